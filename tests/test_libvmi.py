"""Guests under QEMU, read through LibVMI."""

import pytest
from lab import libvmi, views
from lab.guest import Shape
from lab.network import HOST, HOST6
from lab.scans import assert_only_the_scanner_is_stopped, opens

CONFIG = '[policy]\nbackend = "libvmi"'


@pytest.mark.libvmi
@pytest.mark.parametrize("memory_mib", [512, pytest.param(4096, marks=pytest.mark.slow)])
def test_a_scan_is_stopped_through_libvmi(agent, shared_guest, kernel, memory_mib):
    libvmi.require()
    guest = shared_guest(Shape(kernel, memory_mib))
    agent.configure(CONFIG)
    vm = agent.protect(guest)
    assert (vm["kernel"], vm["memory"]) == (guest.release, "libvmi"), vm["reason"]
    assert_only_the_scanner_is_stopped(agent, guest)
    guest.end_jobs()
    guest.run("hoard 3 6")
    assert views.assert_same_processes(agent, guest) and views.assert_same_sockets(agent, guest)
    agent.configure("")
    assert agent.protect(guest)["memory"] == "mapped"


def test_a_guest_that_libvmi_cannot_read_keeps_its_header_rules(agent, shared_guest, kernel):
    guest = shared_guest(Shape(kernel, shared_memory=False))
    agent.configure(CONFIG)
    assert "LibVMI cannot be used (QEMU does not share" in agent.protect(guest)["reason"]
    agent.await_event("header-only")
    agent.add_rule(f"deny ip {HOST} vm web")
    assert (opens(guest, 501), opens(guest, 501, HOST6)) == (False, True)
