"""A guest on real KVM with vhost-net, where a kernel thread sends its packets instead of QEMU."""

import pytest
from lab import one_shots
from lab.agent import Nested
from lab.kvm import KvmGuest, KvmHost
from lab.network import HOST, OPEN_PORT
from lab.scans import assert_only_the_scanner_is_stopped, connections, opens
from lab.waiting import wait_for

pytestmark = pytest.mark.kvm
OTHER_HOST = "198.51.100.66"


@pytest.fixture(scope="module")
def host(lab_network):
    host = KvmHost(lab_network)
    yield host
    host.stop()


@pytest.fixture(scope="module")
def booted_guest(host):
    guest = KvmGuest(host, "6.1")
    yield guest.await_shell()
    guest.stop()


@pytest.fixture
def agent(host):
    agent = Nested(host).start()
    yield agent
    agent.close()


@pytest.fixture
def guest(booted_guest, agent, network):
    vm = agent.protect(booted_guest)
    assert vm["kernel"] == booted_guest.release, vm["reason"]
    yield booted_guest
    booted_guest.end_jobs()


def test_the_guest_runs_on_kvm_and_a_vhost_worker_carries_its_packets(host, booted_guest, network):
    assert booted_guest.monitor("query-kvm") == {"enabled": True, "present": True}
    worker = host.run(f"busybox pidof vhost-{booted_guest.qemu.pid}")

    def wakeups():
        return int(host.run(f"grep ^voluntary_ctxt_switches /proc/{worker}/status").split()[1])

    before = wakeups()
    booted_guest.run(f"stream udp {HOST} {OPEN_PORT} 1000 20 20")
    wait_for(lambda: network.bytes_received == 20_000, "the datagrams")
    assert wakeups() >= before + 10


def test_a_scan_is_stopped_at_its_process(agent, guest):
    assert_only_the_scanner_is_stopped(agent, guest)


def test_a_held_flow_arrives_whole_unless_its_user_is_denied(agent, guest, network):
    agent.configure("[journal]\nenabled = true")
    agent.add_rule("deny vm web uid 666")
    guest.run(f"stream tcp {HOST} {OPEN_PORT} 100000 20 0", 501)
    wait_for(lambda: network.bytes_received == 2_000_000, "the whole transfer")
    allowed = agent.counters()
    assert allowed["held"] == allowed["released"] > 0
    assert allowed["probed_lookups"] > 0
    assert allowed["dropped"] == allowed["unknown_senders"] == 0

    assert connections(guest, 666, 1, OTHER_HOST) == {"opened": 0, "refused": 0, "lost": 1}
    agent.await_verdicts("web")
    denied = agent.counters()
    assert denied["held"] > allowed["held"] and denied["dropped"] > 0
    assert [packet for packet in network.seen() if packet.dst == OTHER_HOST] == []
    assert opens(guest, 501, OTHER_HOST)
    assert any(packet.dst == OTHER_HOST for packet in network.seen())


def test_the_probe_names_one_shot_senders_from_the_vhost_worker(agent, guest):
    rule = agent.add_rule(f"deny vm web uid {one_shots.DENIED}")
    for kind in one_shots.KINDS:
        one_shots.assert_only_the_innocent_arrives(guest, kind, 50)
    counters = agent.counters()
    assert counters["probe_verdicts"] > 200 and counters["unknown_senders"] == 0
    agent("rule", "del", rule)
    one_shots.assert_a_scan_names_its_user(agent, guest, "datagram")
