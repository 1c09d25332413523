"""A virtual machine of Debian's Incus, on real KVM."""

import re

import pytest
from lab.agent import Nested
from lab.incus import IncusHost, Instance
from lab.scans import assert_only_the_scanner_is_stopped, assert_scan_is_stopped
from lab.waiting import wait_for

pytestmark = [pytest.mark.kvm, pytest.mark.slow]


@pytest.fixture(scope="module")
def host(lab_network):
    host = IncusHost(lab_network)
    yield host
    host.stop()


@pytest.fixture
def agent(host, network):
    agent = Nested(host).start()
    yield agent
    agent.close()


def test_a_scan_is_stopped_through_restarts_of_the_vm_and_the_agent(agent, host):
    host.incus("create --empty box -c security.privileged=true")
    assert "is a container" in agent.attempt("vm", "protect", "box").stderr
    agent.configure('[incus]\nprotect = ["*"]\n[policy]\nmode = "enforce"')
    vm = Instance(host, "first", "6.1")
    # Incus would fail the start if the filter's qdisc were there before this limit's.
    host.incus("config device set first eth0 limits.egress=100Mbit")
    vm.start().await_shell(600)
    (shown,) = agent.json("vm", "list")
    assert [port["hook"] for port in shown["ports"]] == ["ingress"]
    vm.stop()

    host.incus("rename first web")
    advice = re.search(r"raw\.qemu='(.*)'", shown["reason"])[1]
    vm.name = "web"
    vm.set_options(advice.replace("/first/", "/web/"))
    vm.start().await_shell(600)
    wait_for(lambda: agent.vm()["kernel"] == vm.release, "the guest to be read", 120, 1)
    assert agent.vm()["uuid"] == shown["uuid"]
    assert_only_the_scanner_is_stopped(agent, vm)
    vm.end_jobs()

    agent.restart()
    wait_for(lambda: agent.vm()["kernel"] == vm.release, "the guest to be read again", 120, 1)
    assert_scan_is_stopped(agent, vm)
