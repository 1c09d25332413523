"""A block holds against senders that are hard to find, and costs others who send alike nothing."""

import pytest
from lab.cases import one_quick
from lab.guest import Shape
from lab.network import HOST, SILENT_HOST, SILENT_HOST6
from lab.scans import connections, scan_until_blocked
from lab.waiting import wait_for

pytestmark = pytest.mark.matrix

COUNT = 15
# The modules that each needs. An ordinary guest loads them by itself, for any user.
MODULES = {"sctp": ["crc32c", "sctp"], "dccp": ["dccp_ipv4"], "l2tp": ["l2tp_ip"], "smc": ["smc"]}
KINDS = ["waiting_parent", "crowd", "great_crowd", "busy_family", "rebinding", "other_source"]


@pytest.fixture
def unprotected(agent, shared_guest, kernel):
    """With one vCPU, a sender seldom gets as far as closing its socket before the lookup."""
    return shared_guest(Shape(kernel, cpus=2))


def evade(guest, kind, uid, host, count=COUNT):
    job = guest.spawn(f"env SOURCE={guest.address} evade {kind} {host} 7000 {count}", uid)
    job.await_output("sent")
    return job


def arrivals(network, host):
    return [packet for packet in network.seen() if packet.dst == host]


def assert_only_the_denied_user_is_stopped(agent, guest, kind):
    network, denied, innocent = guest.network, "198.51.100.66", "198.51.100.67"
    if kind in MODULES:
        guest.load_modules(*MODULES[kind])
    agent.add_rule("deny vm web uid 501")
    sender = evade(guest, kind, 501, denied)
    wait_for(lambda: agent.rules()[0]["hits"] >= COUNT or arrivals(network, denied), "verdicts")
    if kind == "l2tp":
        # It has no ports, so nothing but its process tells one socket's packets from another's.
        sender.stop("KILL")
    evade(guest, kind, 502, innocent)
    wait_for(lambda: len(arrivals(network, innocent)) >= COUNT, "the other user's packets", 2)
    assert arrivals(network, denied) == []


@pytest.mark.parametrize("kind", [*KINDS, "fleeting_children", "sctp", "l2tp"])
@pytest.mark.parametrize("method", one_quick("probe", "tables"))
def test_a_denied_user_gets_nothing_out_and_another_everything(agent, unprotected, method, kind):
    agent.restart("--lookup", method).protect(unprotected)
    assert_only_the_denied_user_is_stopped(agent, unprotected, kind)


@pytest.mark.kernels_except("backport")
@pytest.mark.parametrize("kind", ["udp_lite", "dccp", "smc"])
def test_nor_by_the_protocols_that_newer_kernels_lack(agent, guest, kind):
    assert_only_the_denied_user_is_stopped(agent, guest, kind)


@pytest.mark.parametrize("kind", ["waiting_parent", "crowd", "rebinding"])
def test_a_rule_that_denies_every_candidate_drops(agent, guest, network, kind):
    agent.add_rule("deny vm web comm evade")
    evade(guest, kind, 501, SILENT_HOST, 5)
    wait_for(lambda: agent.rules()[0]["hits"] >= 5 or network.probed(), "verdicts")
    assert network.probed() == set()


@pytest.mark.parametrize("host", one_quick(SILENT_HOST, SILENT_HOST6))
@pytest.mark.parametrize("method", ["probe", "tables", "traversal"])
def test_a_syn_whose_socket_is_gone_is_dropped_only_where_a_senders_rule_could_match(
    agent, unprotected, network, method, host
):
    guest = unprotected
    agent.restart("--lookup", method).protect(guest)
    agent.add_rule(f"deny ip {host} vm web uid 501")
    # Every socket is closed by the time that the agent looks.
    with agent.stopped():
        evade(guest, "closed_syn", 501, host)
    evade(guest, "closed_syn", 501, HOST)
    wait_for(lambda: len(network.probed()) >= COUNT, "the SYNs that no rule concerns")
    assert network.probed() == {(HOST, port) for port in range(7000, 7000 + COUNT)}
    assert agent.rules()[0]["hits"] == COUNT
    assert connections(guest, 502, 10, host) == {"opened": 10, "refused": 0, "lost": 0}


def test_an_unattributed_rule_spares_every_sender_that_can_be_named(agent, unprotected, network):
    agent.restart("--lookup", "tables").protect(guest := unprotected)
    # Its sockets are gone before the agent looks, so the scan can only earn an unattributed rule.
    agent.add_rule("allow vm web uid 998")
    with agent.stopped():
        evade(guest, "closed_syn", 501, SILENT_HOST, 80)
    rule = agent.await_rule()
    assert (rule["unattributed"], rule["ip"]) == (True, SILENT_HOST)
    scanner = guest.spawn(f"evade closed_syn {SILENT_HOST} 1 6000", 501)
    for uid in (501, 502):
        assert connections(guest, uid, 10, SILENT_HOST) == {"opened": 10, "refused": 0, "lost": 0}
    assert scanner.is_running() and agent.rules()[1]["hits"] > 0


@pytest.mark.kernels_except("backport")
def test_a_scan_by_udp_lite_is_stopped_at_its_process(agent, guest, network):
    scanner, rule = scan_until_blocked(agent, guest, f"evade udp_lite {SILENT_HOST} 1 3000", 501)
    assert (rule["pid"], rule["ip"], rule["proto"]) == (scanner.pid, SILENT_HOST, "136")
    assert 0 < len(arrivals(network, SILENT_HOST)) <= 100
