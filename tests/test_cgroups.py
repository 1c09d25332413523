"""Rules that name a cgroup, in guests with cgroups of version 1."""

import pytest
from lab.guest import Shape
from lab.network import HOST, SILENT_HOST
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for

pytestmark = pytest.mark.matrix

PHP, MAIL = "/system.slice/php.service", "/system.slice/mail.service"


def within(guest, cgroup, command):
    guest.run(f"mkdir -p /sys/fs/cgroup{cgroup}")
    return f"sh -c 'echo $$ >/sys/fs/cgroup{cgroup}/cgroup.procs; exec as 33 {command}'"


def test_systemds_hierarchy_tells_one_users_services_apart(agent, own_guest, network, kernel):
    guest = own_guest(Shape(kernel, command_line="cgroups=systemd")).await_shell()
    agent.protect(guest)
    added = agent.attempt("rule", "add", f"deny ip {SILENT_HOST} vm web cgroup {PHP}")
    assert "a socket that is closed at once escapes rule 1" in added.stderr
    for port, lookup in (5000, "probe"), (5002, "tables"):
        agent.restart("--lookup", lookup).protect(guest)
        hits = agent.rules()[0]["hits"]
        guest.spawn(within(guest, PHP, f"senders udp {SILENT_HOST} {port}"))
        wait_for(lambda hits=hits: agent.rules()[0]["hits"] > hits, "the rule to be hit")
        guest.spawn(within(guest, MAIL, f"senders udp {SILENT_HOST} {port + 1}"))
        wait_for(lambda port=port: (SILENT_HOST, port + 1) in network.probed(), "the bystander")
        assert (SILENT_HOST, port) not in network.probed()
        assert (agent.counters()["lookups"] == 0) == (lookup == "probe")

    scan_until_blocked(agent, guest, within(guest, PHP, nmap("-sT", HOST)), 0)
    assert agent.await_event("attack-confirmed")["sender"]["cgroup"] == PHP


def test_a_rule_that_cannot_apply_says_so(agent, own_guest, kernel):
    guest = own_guest(Shape(kernel, command_line="cgroups=openrc")).await_shell()
    agent.protect(guest)

    def warning(rule, *flags):
        return agent.attempt("rule", "add", rule, *flags).stderr

    assert warning("deny uid 33") == warning("deny port 25") == ""
    complaint = "rule 3 cannot apply in web, where there are no cgroups"
    assert complaint in warning(f"deny cgroup {PHP}", "--dry-run")
    assert complaint in warning(f"deny cgroup {PHP}")
    assert complaint in agent("vm", "show", "web")

    assert "without /sys/fs/cgroup" in warning(f"deny cgroup /sys/fs/cgroup{PHP}", "--dry-run")

    guest.run("mkdir /tmp/unified; mount -t cgroup2 cgroup /tmp/unified; mkdir /tmp/unified/job")
    assert agent.vm()["unfit_rules"] == []
    assert agent("vm", "list").rstrip().endswith("Running guests that are read: 1 of 1")

    agent.configure('[vm.web]\nintrospection = "off"')
    (note,) = agent.vm()["unfit_rules"]
    assert note.startswith("rules 1, 3 cannot apply in web, where no sender can be named")
    assert "read: 0 of 1\n  web: its policy has introspection off; to" in agent("vm", "list")
    agent.configure('[vm.web]\npreset = "router"')
    assert "set preset=none" in agent("vm", "list")
