"""The scans that the tests, the demo and the benchmarks run."""

import json

from .network import HOST, OPEN_PORT
from .waiting import wait_for

# Under emulation, a lookup by a helper or in dom0 can take longer than nmap keeps a socket by
# default, and the sender is then unknown.
PATIENT = "-sT --min-rtt-timeout 10s --initial-rtt-timeout 10s"


def nmap(kind, target, ports="1-1000"):
    family = "-6" if ":" in target else ""
    return f"nmap {family} -n -Pn {kind} -p {ports} --host-timeout 90s {target}"


def scan_until_blocked(agent, guest, command, uid):
    """Runs a scan until one more rule has been generated and has stopped some of it."""
    known = {rule["id"] for rule in agent.rules()}
    scanner = guest.spawn(command, uid)
    rule = agent.await_rule(lambda rule: rule["id"] not in known)
    agent.await_rule(lambda later: later["id"] == rule["id"] and later["hits"] > rule["hits"])
    return scanner, rule


def connections(guest, uid, count, host=HOST):
    """How many of so many connections were opened, refused and lost."""
    return json.loads(guest.run(f"client {host} {OPEN_PORT} {count} 0", uid))


def opens(guest, uid, host=HOST):
    return connections(guest, uid, 1, host)["opened"] == 1


def assert_scan_is_stopped(agent, guest, command=None):
    """At the right process, and early. The scanner is ended, and its rule deleted."""
    guest.network.forget()
    scanner, rule = scan_until_blocked(agent, guest, command or nmap(guest.CONNECT_SCAN, HOST), 501)
    assert (rule["pid"], rule["uid"]) == (scanner.pid, 501)
    assert 0 < len(guest.network.probed()) <= 100
    scanner.stop("KILL")
    agent("rule", "del", rule["id"])


def assert_only_the_scanner_is_stopped(agent, guest, kind=None, uid=501, target=HOST):
    """Its own user's other processes, and another user's, keep their connections and open more."""
    network = guest.network
    transfer = guest.spawn(f"stream tcp {target} {OPEN_PORT} 2000 100000 50", uid)
    bystanders = [guest.spawn(f"client {target} {OPEN_PORT} 5000 20", who) for who in (uid, 502)]
    scanner, rule = scan_until_blocked(agent, guest, nmap(kind or guest.CONNECT_SCAN, target), uid)
    assert (rule["pid"], rule["uid"], rule["ip"], rule["vm"]) == (scanner.pid, uid, target, "web")

    # The scanner keeps trying, and so do the others.
    probed, found = network.probed(), agent.senders_found()
    pace = agent.RULE_PATIENCE, agent.POLL_EVERY
    wait_for(lambda: agent.senders_found() > found + 60, "traffic under the rule", *pace)
    network.await_traffic()
    reports = [json.loads(job.stop()) for job in bystanders]
    assert network.probed() == probed
    assert 0 < len(probed) <= 100
    assert all(r["opened"] > 10 and r["lost"] == r["refused"] == 0 for r in reports), reports
    assert transfer.is_running()
    assert len(agent.rules()) == 1
    print(f"{len(probed)} ports were probed")
