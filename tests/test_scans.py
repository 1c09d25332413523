"""A scan is stopped at its sender, and nothing else is."""

import json

import pytest
from lab.cases import one_quick, one_quick_row
from lab.guest import Shape
from lab.network import HOST, HOST6, OPEN_PORT, SILENT_HOST, SILENT_HOST6
from lab.scans import assert_only_the_scanner_is_stopped, nmap, scan_until_blocked
from lab.waiting import wait_for


@pytest.mark.matrix
@pytest.mark.parametrize("target", one_quick(SILENT_HOST, HOST))
@pytest.mark.parametrize(("kind", "uid"), one_quick_row(("-sT", 501), ("-sS", 0)))
def test_nmap_is_stopped_and_bystanders_lose_nothing(agent, guest, kind, uid, target):
    assert_only_the_scanner_is_stopped(agent, guest, kind, uid, target)


@pytest.mark.parametrize(
    ("kind", "uid", "target"),
    [
        ("-sF", 0, HOST),
        pytest.param("-sN", 0, HOST, marks=pytest.mark.slow),
        pytest.param("-sX", 0, HOST, marks=pytest.mark.slow),
        ("-sU --min-rate 200", 0, HOST),
        ("-sS -f", 0, HOST),
        ("-sS --min-rate 50000", 0, SILENT_HOST),
        ("-sT", 501, HOST6),
        ("-sS", 0, SILENT_HOST6),
        ("-sU --min-rate 200", 0, HOST6),
        ("-sS --send-eth", 0, HOST),
    ],
)
def test_other_kinds_of_scan_are_stopped(agent, guest, network, kind, uid, target):
    scanner, rule = scan_until_blocked(agent, guest, nmap(kind, target), uid)
    assert (rule["pid"], rule["uid"], rule["ip"]) == (scanner.pid, uid, target)
    assert 0 < len(network.probed()) <= 100


@pytest.mark.parametrize(("kind", "uid"), one_quick_row(("-sT", 501), ("-sS", 0)))
@pytest.mark.parametrize("flags", [("--lookup", "traversal"), ("--attach", "clsact")])
def test_the_traversal_and_clsact_stop_a_scan_too(agent, unprotected, flags, kind, uid):
    agent.restart(*flags).protect(unprotected)
    assert_only_the_scanner_is_stopped(agent, unprotected, kind, uid, HOST)


def test_a_bystander_that_starts_during_a_fast_scan_loses_nothing(agent, guest):
    guest.spawn(nmap("-sS --min-rate 2000", SILENT_HOST, "1-8000"))
    wait_for(lambda: agent.events("attack-suspected"), "the inspection phase")
    report = json.loads(guest.run(f"client {SILENT_HOST} {OPEN_PORT} 100 20"))
    assert report == {"opened": 100, "refused": 0, "lost": 0}
    assert agent.await_rule()["hits"] > 100


def test_a_loop_with_one_process_per_port_is_stopped_at_its_user(agent, guest, network):
    loop = f"sh -c 'for port in $(seq 1000); do /opt/nc -n -z -w 1 {HOST} $port; done'"
    _, rule = scan_until_blocked(agent, guest, loop, 501)
    assert (rule["pid"], rule["uid"], rule["initiated"]) == (None, 501, True)
    assert len(network.probed()) <= 100
    assert json.loads(guest.run(f"client {HOST} {OPEN_PORT} 5 0", 502))["opened"] == 5


def test_five_scans_by_a_user_become_one_rule_that_spares_the_rest(agent, guest, network):
    guest.spawn("httpd -f -p 8000 -h /www", 501)
    for _ in range(5):
        scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)[0].stop("KILL")
    (rule,) = agent.rules()
    assert (rule["pid"], rule["uid"], rule["ip"]) == (None, 501, HOST)

    network.forget()
    guest.spawn(nmap("-sT", HOST), 501)
    agent.await_rule(lambda later: later["hits"] >= rule["hits"] + 15)
    assert network.probed() == set()
    assert json.loads(guest.run(f"client {HOST} {OPEN_PORT} 5 0", 502))["opened"] == 5
    assert network.fetch_page(guest, 8000) == "Still here.\n"


def test_a_guest_that_is_scanned_is_not_taken_for_the_scanner(agent, guest, shared_guest, kernel):
    neighbour = shared_guest(Shape(kernel, shared_memory=False))
    assert agent.protect(neighbour, "db")["memory"] == "process"
    assert agent.vm()["memory"] == "mapped"
    for attacker, name, victim in [(guest, "web", neighbour), (neighbour, "db", guest)]:
        resets_sent = "awk '/^Tcp: [0-9]/ { print $15 }' /proc/net/snmp"
        before = int(victim.run(resets_sent))
        scanner, rule = scan_until_blocked(agent, attacker, nmap("-sT", victim.address), 501)
        assert (rule["vm"], rule["pid"], rule["ip"]) == (name, scanner.pid, victim.address)
        assert 0 < int(victim.run(resets_sent)) - before <= 100
    assert len(agent.rules()) == 2
