"""Rules that an operator adds, on real traffic."""

import socket
import time

import pytest
from lab.cases import one_quick
from lab.network import HOST, HOST6, OPEN_PORT
from lab.scans import nmap, opens, scan_until_blocked
from lab.waiting import wait_for


@pytest.mark.parametrize("proto", ["tcp", "udp"])
@pytest.mark.parametrize(
    "selector", ["pid {pid}", *one_quick(f"port {OPEN_PORT}", "uid 501", "initiated")]
)
def test_a_rule_stops_a_running_flow_until_it_is_deleted(agent, guest, network, proto, selector):
    stream = guest.spawn(f"stream {proto} {HOST} {OPEN_PORT} 1000 20000 5", 501)
    network.await_traffic()
    rule = agent.add_rule(f"deny vm web {selector.format(pid=stream.pid)}")
    wait_for(lambda: agent.rules()[0]["hits"], "a first dropped packet")
    network.forget()
    hits = agent.rules()[0]["hits"]
    wait_for(lambda: agent.rules()[0]["hits"] > hits, "more dropped packets")
    assert [packet for packet in network.seen() if packet.dst == HOST] == []

    agent("rule", "del", rule)
    network.await_traffic()


@pytest.mark.parametrize(("method", "held"), [("probe", 0), ("tables", 1)])
def test_a_long_flows_sender_is_found_once_and_with_no_rule_never(
    agent, unprotected, network, method, held
):
    agent.restart("--lookup", method).protect(guest := unprotected)
    transfer = f"stream tcp {HOST} {OPEN_PORT} 100000 200 0"
    guest.run(transfer, 501)
    wait_for(lambda: network.bytes_received == 20_000_000, "the whole transfer")
    idle = agent.counters()
    assert idle["packets"] > 200
    assert idle["lookups"] == idle["held"] == idle["probe_verdicts"] == 0

    agent.add_rule("deny vm web uid 666")
    guest.run(transfer, 501)
    wait_for(lambda: network.bytes_received == 40_000_000, "the whole transfer")
    ruled = agent.counters()
    assert ruled["lookups"] == ruled["held"] == ruled["released"] == held
    assert ruled["probe_verdicts"] == 1 - held
    assert ruled["cache_hits"] > 200


def test_without_the_decision_cache_every_packet_is_looked_up(agent, unprotected, network):
    agent.restart("--without", "decision-cache").protect(unprotected)
    agent.add_rule("deny vm web uid 666")
    unprotected.run(f"stream tcp {HOST} {OPEN_PORT} 1000 50 5", 501)
    wait_for(lambda: network.bytes_received == 50_000, "the whole transfer")
    counters = agent.counters()
    assert counters["cache_hits"] == 0 and counters["lookups"] > 10
    assert not opens(unprotected, 666)


@pytest.mark.parametrize("host", [HOST, HOST6])
def test_large_packets_arrive_whole_when_they_are_held(agent, unprotected, network, host):
    agent.restart("--log-senders").protect(guest := unprotected)
    # Each change of the rules has the next packets held, which here are GSO frames.
    agent.add_rule("deny vm web uid 666")
    stream = guest.spawn(f"stream tcp {host} {OPEN_PORT} 100000 200 10", 501)
    uids = iter(range(700, 9000))
    while stream.is_running():
        agent.add_rule(f"deny vm web uid {next(uids)}")
    wait_for(lambda: network.bytes_received == 20_000_000, "the whole transfer")
    counters = agent.counters()
    assert counters["held"] == counters["released"] > 3


@pytest.mark.parametrize("host", [HOST, HOST6])
def test_fragments_follow_the_verdict_on_their_sender(agent, guest, network, host):
    agent.add_rule("deny vm web uid 666")
    datagrams = f"stream udp {host} {OPEN_PORT} 9000 3 300"
    guest.run(datagrams, 666)
    assert [packet for packet in network.seen() if packet.dst == host] == []
    assert agent.counters()["dropped"] == 3 * 7
    guest.run(datagrams, 501)
    wait_for(lambda: network.bytes_received == 27_000, "three whole datagrams")


def test_a_reused_udp_port_gets_its_new_senders_verdict(agent, guest, network):
    agent.add_rule("deny vm web uid 666")
    lines = "(for n in $(seq 15); do echo 123456789; sleep 0.2; done)"
    send = f"{lines} | /opt/nc -u -q0 -p 5000 {HOST} {OPEN_PORT}"
    guest.run(send, 501)
    wait_for(lambda: network.bytes_received == 150, "the allowed datagrams")
    guest.run(send, 666)
    assert network.bytes_received <= 150 + 70
    assert agent.rules()[0]["hits"] >= 8


def test_allow_beats_deny_by_sender(agent, guest, network):
    guest.spawn("httpd -f -p 8000 -h /www", 998)
    agent.add_rule("deny ip 0.0.0.0/0 proto tcp vm web")
    agent.add_rule("allow vm web uid 998")
    assert (opens(guest, 998), opens(guest, 501), opens(guest, 501, HOST6)) == (True, False, True)
    assert network.fetch_page(guest, 8000) == "Still here.\n"


def test_a_rule_on_a_user_covers_its_server_unless_it_says_initiated(agent, guest, network):
    guest.spawn("httpd -f -p 8000 -h /www", 501)
    agent.add_rule("deny vm web uid 501 initiated")
    assert network.fetch_page(guest, 8000) == "Still here.\n"
    agent.add_rule("deny vm web uid 501")
    with pytest.raises(TimeoutError):
        network.fetch_page(guest, 8000, timeout=3)


def test_a_vm_that_may_open_nothing_still_finds_its_neighbours_and_answers(agent, guest, network):
    guest.spawn("httpd -f -p 8000 -h /www", 501)
    agent.add_rule("deny vm web initiated")
    assert not opens(guest, 600)
    guest.run("ip neigh flush all")
    assert network.fetch_page(guest, 8000) == "Still here.\n"
    with network.at_target():
        socket.create_connection((guest.address6, 8000), timeout=10).close()


@pytest.mark.parametrize("selector", ["initiated", "uid 501 initiated"])
def test_a_connection_accepted_before_protection_is_spared(agent, unprotected, network, selector):
    unprotected.spawn("busybox nc -l -p 7000 -e cat", 501)
    with network.connect(unprotected, 7000) as connection:
        connection.sendall(b"before")
        assert connection.recv(10) == b"before"
        agent.protect(unprotected)
        agent.add_rule(f"deny vm web {selector}")
        connection.sendall(b"after")
        assert connection.recv(10) == b"after"
    assert not opens(unprotected, 501)


def test_so_is_the_rest_of_an_answer_whose_server_has_closed_it(agent, unprotected, network):
    unprotected.run("sysctl -qw net.ipv4.tcp_wmem='4096 2000000 4194304'")
    server = unprotected.spawn("busybox nc -l -p 7000 -e head -c 1000000 /dev/zero", 501)
    with network.connect(unprotected, 7000) as connection:
        server.wait()
        unprotected.run("sysctl -qw net.ipv4.tcp_wmem='4096 16384 4194304'")
        agent.protect(unprotected)
        agent.add_rule("deny vm web uid 501 initiated")
        assert len(connection.makefile("rb").read()) == 1_000_000
    assert agent.counters()["probed_lookups"] > 0


def test_a_generated_rule_lasts_while_it_is_hit_and_then_expires(agent, unprotected):
    agent.restart("--rule-idle", "3s").protect(unprotected)
    scanner, rule = scan_until_blocked(agent, unprotected, nmap("-sT --min-rate 20", HOST), 501)
    time.sleep(5)
    assert [later["id"] for later in agent.rules()] == [rule["id"]]
    scanner.stop("KILL")
    wait_for(lambda: agent.events("rule-expired"), "the rule to expire")
    assert agent.rules() == []


def test_a_rule_with_a_ttl_goes_by_itself(agent, guest):
    agent("rule", "add", "deny", "vm", "web", "uid", "501", "--ttl", "5s")
    assert not opens(guest, 501)
    wait_for(lambda: agent.events("rule-expired"), "the rule to expire")
    assert opens(guest, 501)


@pytest.mark.parametrize("flags", one_quick((), ("--attach", "clsact")), ids=["tcx", "clsact"])
def test_rules_and_vms_outlast_the_agent(agent, unprotected, flags):
    agent.restart(*flags).protect(unprotected)
    agent.add_rule(f"deny ip {HOST6} vm web")
    agent.add_rule("deny vm web uid 501")
    agent.stop(kill=True)

    def assert_both_hold():
        assert not opens(unprotected, 502, HOST6) and not opens(unprotected, 501)
        assert opens(unprotected, 502)

    assert_both_hold()
    agent.start(*flags)
    assert_both_hold()


def test_an_exported_generated_rule_still_names_its_process(agent, guest, network):
    scanner, rule = scan_until_blocked(agent, guest, nmap("-sT --min-rate 50", HOST), 501)
    guest.run(f"kill -STOP {scanner.pid}")
    exported = agent("rule", "export")
    agent("rule", "del", rule["id"])
    agent("rule", "import", "-", input=exported)
    assert agent("rule", "export") == exported
    network.forget()
    guest.run(f"kill -CONT {scanner.pid}")
    agent.await_rule(lambda later: later["hits"] > 10 and later["pid"] == scanner.pid)
    assert network.probed() == set()


def test_a_rule_against_everything_takes_force(agent, native):
    done = agent.attempt("rule", "add", "deny")
    assert done.returncode == 1 and "every VM off the network" in done.stderr
    assert "every VM" in agent.attempt("rule", "add", "deny", "--dry-run").stderr
    assert "limit all that every VM" in agent.attempt("rule", "add", "limit 1 kbit/s").stderr
    assert agent.rules() == [] and native.reaches(1)
    agent("rule", "add", "deny", "--force")
    assert len(agent.rules()) == 1
