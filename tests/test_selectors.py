"""Rules by cgroup, ancestor and name, and what is recorded of an attacker."""

import json

import pytest
from lab.network import HOST, OPEN_PORT
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for

CLIENT = f"client {HOST} {OPEN_PORT} 1 0"


def within(cgroup, uid, command):
    folder = f"/sys/fs/cgroup{cgroup}"
    return f"sh -c 'mkdir -p {folder}; echo $$ >{folder}/cgroup.procs; exec as {uid} {command}'"


def opened(output):
    return json.loads(output)["opened"] == 1


@pytest.mark.matrix
def test_cgroup_covers_its_subtree(agent, guest):
    agent.add_rule("deny vm web cgroup /system.slice/php.service")
    cgroups = ["/system.slice/php.service/pool", "/system.slice/php.service2", "/system.slice"]
    assert [opened(guest.run(within(cgroup, 33, CLIENT))) for cgroup in cgroups] == [
        False,
        True,
        True,
    ]


def test_a_deep_cgroup_does_not_escape_its_top(agent, guest):
    agent.add_rule("deny vm web cgroup /top")
    assert not opened(guest.run(within("/top" + f"/{'x' * 200}" * 5, 33, CLIENT)))


def test_ancestor_covers_descendants(agent, guest):
    wait = "until [ -e /tmp/go-$$ ]; do sleep 0.1; done"
    parent = guest.spawn(f"""sh -c '{wait}; sh -c "{CLIENT}; :"; :'""", 501)
    agent.add_rule(f"deny vm web ancestor {parent.pid}")
    guest.run(f"touch /tmp/go-{parent.pid}")
    assert (opened(parent.wait()), opened(guest.run(CLIENT, 501))) == (False, True)


def test_comm_matches_the_whole_name(agent, guest):
    guest.run("cp /opt/client '/tmp/my client'")
    agent("rule", "add", "deny", "vm", "web", "comm", "my client")
    assert not opened(guest.run(CLIENT.replace("client", "'/tmp/my client'"), 501))
    assert opened(guest.run(CLIENT, 501))


def test_a_generated_rule_covers_later_children_but_not_a_reused_pid(agent, guest):
    scanner, rule = scan_until_blocked(
        agent, guest, f"senders scan_then_fork {HOST} {OPEN_PORT}", 501
    )
    assert rule["pid"] == scanner.pid
    guest.run(f"kill -USR1 {scanner.pid}")
    assert not opened(wait_for(scanner.output, "the child's connection"))

    scanner.stop("KILL")
    reuse = f"echo {scanner.pid - 1} >/proc/sys/kernel/ns_last_pid; as 501 {CLIENT} & wait; echo $!"
    report, pid = guest.run(reuse).splitlines()
    assert (int(pid), opened(report)) == (scanner.pid, True)


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["probe", "tables"])
def test_a_scanner_gains_nothing_as_a_daemon(agent, unprotected, network, method):
    agent.restart("--lookup", method).protect(guest := unprotected)
    scanner, _ = scan_until_blocked(agent, guest, f"senders scan_then_daemonize {HOST} 1", 501)
    guest.run(f"kill -USR1 {scanner.pid}")
    wait_for(lambda: not scanner.is_running(), "its first process to end")
    network.forget()
    hits = agent.rules()[0]["hits"]
    agent.await_rule(lambda rule: rule["hits"] > hits + 100)
    assert network.probed() == set() and len(agent.rules()) == 1
    assert opened(guest.run(CLIENT, 501))


@pytest.mark.matrix
@pytest.mark.parametrize("flags", [(), ("--command-lines",)], ids=["default", "switched-on"])
def test_the_attacker_is_described_and_its_command_line_only_on_request(agent, unprotected, flags):
    agent.restart(*flags).protect(unprotected)
    unprotected.run("mkdir -p /mnt; mount -t tmpfs mnt /mnt; mkdir /mnt/.x; cp /opt/nmap /mnt/.x")
    command = nmap("-sT", HOST)
    shell, rule = scan_until_blocked(agent, unprotected, f"sh -c '/mnt/.x/{command}; :'", 501)
    sender = agent.events("attack-confirmed")[0]["sender"]
    assert (sender["pid"], sender["executable"]) == (rule["pid"], "/mnt/.x/nmap")
    assert sender["parents"] == [{"pid": shell.pid, "comm": "sh"}, {"pid": 1, "comm": "console"}]
    assert sender["command_line"] == (f"/mnt/.x/{command}".split() if flags else None)
