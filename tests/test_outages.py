"""A worm in many VMs is stopped in each, and a real outage makes no rule."""

import contextlib
import socket
import subprocess

import pytest
from lab.cases import one_quick
from lab.network import HOST, OPEN_PORT, SILENT_HOST, ip
from lab.scans import nmap
from lab.services import running
from lab.waiting import wait_for


def try_hosts(vm, numbers):
    """Opens a connection to each of these hosts, without waiting for any."""
    with vm.inside():
        sockets = [socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK) for _ in numbers]
    for opened, number in zip(sockets, numbers, strict=True):
        opened.connect_ex((f"198.51.100.{number}", OPEN_PORT))
    return sockets


@pytest.fixture
def vms(agent, native_vm):
    return [native_vm(agent, f"vm{number}") for number in range(7)]


@pytest.mark.parametrize("host", one_quick(HOST, SILENT_HOST))
def test_vms_that_scan_at_once_each_get_a_rule_and_so_does_the_next(agent, vms, network, host):
    *worm, last = vms
    with contextlib.ExitStack() as scans:
        for vm in worm:
            scans.enter_context(running(vm.inside, nmap("-sT", host), stdout=subprocess.DEVNULL))
        wait_for(lambda: len(agent.rules()) == len(worm), "a rule in every VM")
    network.forget()
    with running(last.inside, nmap("-sT", host), stdout=subprocess.DEVNULL):
        agent.await_rule(lambda rule: rule["vm"] == "vm6" and rule["hits"] > 10)
    assert 0 < len({p.dst_port for p in network.seen() if p.src == last.address}) <= 100
    assert agent.events("brake-engaged") == []


def test_an_outage_makes_no_rule_and_shields_no_scanner(agent, vms, network):
    *clients, scanner = vms
    sockets = [opened for vm in clients for opened in try_hosts(vm, range(1, 21))]

    def acks():
        return {(p.src, p.dst) for p in network.seen() if p.tcp_flags == 0x10}

    wait_for(lambda: len(acks()) >= len(sockets), "every host to answer")

    ip("link set uplink0 down\n")
    try:
        sockets += [opened for vm in clients for opened in try_hosts(vm, range(21, 221))]
        event = agent.await_event("brake-engaged")
        assert event["alert"] and len(event["vms"]) >= 5
        assert "an outage is suspected" in agent("doctor")
    finally:
        ip("link set uplink0 up\n")
    assert scanner.scan(agent, SILENT_HOST)["vm"] == "vm6"
    wait_for(lambda: len(acks()) >= len(sockets), "every connection to get through after all")
    assert [rule["vm"] for rule in agent.rules()] == ["vm6"]
    reasons = {it["reason"] for it in agent.json("incident", "list") if it["vm"] != "vm6"}
    assert any("the network may be down" in reason for reason in reasons)
    agent("resume")
    assert "outage" not in agent("doctor")
    for opened in sockets:
        opened.close()
