"""Hosts that share a real etcd. The senders are native, so that no guest has to boot."""

import contextlib
import json
import os
import re
import shutil
import sqlite3

import pytest
from lab.agent import Agent
from lab.certificates import Authority
from lab.etcd import PREFIX, Etcd, Member, await_agreement
from lab.kernels import output
from lab.network import HOST
from lab.paths import REPO
from lab.waiting import wait_for

UUID = "11111111-2222-3333-4444-555555555555"


def ports(rules):
    return sorted(re.search(r"port (\S+)", text)[1] for text, _ in rules.values())


def await_fate(vm, port, passes):
    wait_for(
        lambda: vm.reaches(port) == passes, f"port {port} to be {'open' if passes else 'shut'}"
    )


def refusal(agent, *arguments):
    done = agent.attempt(*arguments)
    assert done.returncode == 1, done
    return done.stderr


@pytest.mark.parametrize("etcd", [{"members": 3}], indirect=True, ids=["three"])
def test_hosts_agree_after_losing_a_member_and_a_partition(etcd, member, native_vm):
    a, b, c = map(member, "abc")
    web, mail = native_vm(a, "web"), native_vm(c, "mail")
    ids = {port: c.add_rule(f"deny vm mail port {port}") for port in (1, 2, 3)}
    ids |= {port: a.add_rule(f"deny vm web port {port}") for port in (4, 5)}
    await_agreement(a, b, c)

    leader = etcd.leader()
    etcd.kill(leader)
    for host, port in zip((a, b, c), (11, 12, 13), strict=True):
        host.add_rule(f"deny vm web port {port}")
    assert len(await_agreement(a, b, c)) == 8

    assert a.hosts()["c"]["behind"] == 0
    c.cut_off()
    assert "no other host knows" in c.attempt("rule", "add", "deny vm mail port 21").stderr
    assert "no other host knows" in c.attempt("rule", "del", ids[1]).stderr
    c("rule", "del", ids[4])
    c("rule", "del", ids[3])
    c("rule", "del", c.add_rule("deny vm mail port 22"))
    c("rule", "add", "--fleet", "deny port 23")
    c("vm", "set", "mail", "widest-rule=vm")
    generated = mail.scan(c, "198.51.100.7")
    # Adding what is there already must not undo the deletion on the other side.
    assert "if another has deleted" in c.attempt("rule", "add", "deny vm mail port 2").stderr
    a("rule", "del", ids[2])
    a("rule", "del", ids[3])
    b.add_rule("deny vm mail port 31")
    b("rule", "add", "--fleet", "deny port 32")
    b("vm", "set", "mail", "cpu-percent=40")
    assert [mail.reaches(port) for port in (1, 2, 21, 23, 31, 32)] == [1, 0, 0, 0, 1, 1]
    assert [web.reaches(port) for port in (4, 23)] == [0, 1]
    assert (a.hosts()["c"]["behind"], c.hosts()["c"]["state"]) == (5, "cut-off")
    assert "cut off" in c.await_event("output-failed")["message"]

    etcd.compact()
    c.stop(kill=True)
    c.start()
    assert not mail.reaches(21)
    c.reconnect()
    etcd.start(leader)
    rules = await_agreement(a, b, c)
    assert ports(rules) == sorted(["5", "11", "12", "13", "21", "23", "31", "32", "*"])
    assert generated["id"] in rules and len(etcd.list("state/vms/")) == 7 + 2 + 2
    assert [mail.reaches(port) for port in (1, 2, 3, 21, 22, 23, 31, 32)] == [
        1,
        1,
        1,
        0,
        1,
        0,
        0,
        0,
    ]
    assert [web.reaches(port) for port in (4, 5, 13, 23, 32)] == [1, 0, 0, 0, 0]
    assert c.vm("mail")["settings"] == {"cpu-percent": "40", "widest-rule": "vm"}
    assert {(it["state"], it["behind"], it["unsent"]) for it in b.hosts().values()} == {
        ("up", 0, 0)
    }


def test_a_deletion_at_the_very_revision_that_was_compacted_is_not_missed(etcd, member):
    a = member("a")
    rule = a.add_rule(f"deny vm {UUID}")
    wait_for(lambda: etcd.list("records/"), "the host's last write")
    a.add_rule("deny port 1")
    a.stop()
    with sqlite3.connect(a.state_dir / "fleet.db") as db:
        db.execute("UPDATE membership SET revision = ?", [etcd.revision()])
    etcd("del", f"{PREFIX}state/vms/{UUID}/rules/{rule}")
    etcd.compact()
    a.start()
    wait_for(lambda: len(a.rules()) == 1, "the deletion")


@pytest.mark.slow
def test_a_restored_backup_holds_even_when_etcd_has_passed_its_old_revision(etcd, member):
    a = member("a")
    a.add_rule("deny port 1")
    etcd.back_up()
    a.connected().add_rule("deny port 2")
    await_agreement(a)
    a.cut_off()
    revision = etcd.revision()
    etcd.restore()
    while etcd.revision() <= revision + 2:
        etcd("put", "/other", "x")
    a.add_rule("deny port 3")
    a.reconnect()
    assert ports(await_agreement(a)) == ["1", "3"]
    assert sum("/rules/" in key for key in etcd.list()) == 2


@pytest.mark.slow
def test_a_full_disk_raises_one_alert_and_the_host_catches_up(etcd, member):
    a, b = member("a", started=False), member("b")
    a.state_dir.mkdir()
    output("mount", "-t", "tmpfs", "-o", "size=2m", "small", a.state_dir)
    a.start().connected()
    os.system(f"cat /dev/zero >{a.state_dir}/filler 2>&-")
    b("rule", "import", "--fleet", "-", input="".join(f"deny port {n}\n" for n in range(1, 2001)))
    wait_for(lambda: any(it["output"] == "etcd" for it in a.events("output-failed")), "the alert")
    assert "disk is full" in a.json("fleet", "status")["problem"]
    assert len(a.events("fleet-connected")) <= 5
    output("mount", "-o", "remount,size=64m", a.state_dir)
    assert len(await_agreement(a, b)) == 2000


def test_rules_and_pauses_reach_a_vm_a_host_or_the_fleet(etcd, member, native_vm):
    a, b = member("a"), member("b")
    web, mail = native_vm(a, "web"), native_vm(b, "mail")
    wait_for(lambda: a.attempt("vm", "set", "mail").returncode == 0, "a to know of mail")
    generated = mail.scan(b, "198.51.100.7")
    await_agreement(a, b)

    for rule, reach, lifted in [("deny port 1", 2, []), ("allow vm mail", 1, [generated["id"]])]:
        plan = a.json("rule", "add", "--fleet", "--dry-run", rule)
        assert plan["reach"] == {"vms": reach, "hosts": reach}
        assert [it["id"] for it in plan["lifted"]] == lifted
    assert "would lift rule" in a("rule", "add", "--fleet", "--dry-run", "allow ip 198.51.100.7")
    assert list(await_agreement(a, b)) == [generated["id"]] and mail.reaches(1)

    a("rule", "add", "--fleet", "deny port 1")
    a.add_rule("deny port 2")
    a.add_rule("deny port 3 vm mail")
    await_fate(mail, 3, False)
    assert [[vm.reaches(port) for port in (1, 2, 3)] for vm in (web, mail)] == [
        [0, 0, 1],
        [0, 1, 0],
    ]
    assert [len(b.texts(*flags)) for flags in ([], ["--here"], ["--vm", "web"])] == [4, 3, 2]
    assert "(on every host)" in b("rule", "list") and "(on a alone)" in b("rule", "list")
    assert [a("rule", "export", *flags).count("deny") for flags in ([], ["--fleet"])] == [1, 1]
    assert {event["rule"]["port"] for event in b.events("rule-added")} == {1, 3}

    b("pause", "--fleet")
    await_fate(web, 1, True)
    assert mail.reaches(1) and "whole fleet is paused" in a.attempt("resume").stderr
    a("resume", "--fleet")
    await_fate(mail, 1, False)
    assert a.json("pause", "mail")["until"]
    await_fate(mail, 1, True)
    assert not web.reaches(1)
    b("resume")
    assert not mail.reaches(1)

    a("vm", "set", "mail", "Mode = observe")
    await_fate(mail, 1, True)
    assert [(vm["name"], vm["mode"]) for vm in a.hosts()["b"]["vms"]] == [("mail", "observe")]
    assert b.protect(mail, "mail")["mode"] == "observe"
    b.protect(mail, "mail", "--mode", "observe")
    assert b.protect(mail, "mail")["mode"] == "enforce" and not mail.reaches(1)
    wait_for(lambda: "no settings" in a("vm", "set", "mail"), "the mode to go")

    (incident,) = wait_for(lambda: a.json("incident", "list", "--fleet", "--vm", "mail"), "it")
    assert (incident["host"], incident["rule"]["id"]) == ("b", generated["id"])
    a("rule", "del", generated["id"])

    def acts():
        return [(it["host"], it["action"]) for it in b.json("audit", "--fleet", "--vm", "mail")]

    wait_for(lambda: ("a", "rule del") in acts(), "the deletion to be on record")
    assert "root" in b("audit", "--fleet") and b.await_event("rule-deleted")

    assert (
        b.json("vm", "forget", "mail")["still_protected"]
        and a.json("vm", "forget", "mail")["still_protected"]
    )
    b("vm", "unprotect", "mail")
    assert b.json("vm", "forget", mail.uuid)["rules"] == 1
    wait_for(
        lambda: mail.uuid not in etcd("get", "--prefix", PREFIX + "state/") + " ".join(etcd.list()),
        "erasure",
    )
    assert mail.uuid.encode() not in (b.state_dir / "fleet.db").read_bytes()


@pytest.mark.slow
def test_a_rule_lasts_everywhere_while_it_is_hit_and_ends_everywhere(member, native_vm):
    a, b = member("a"), member("b")
    web = native_vm(a, "web")
    a.add_rule("deny vm web port 1 origin auto idle 8s")
    first, same = (
        b.json("rule", "add", "--fleet", "--ttl", ttl, "deny port 2") for ttl in ("9s", "1s")
    )
    longer = b.json("rule", "add", "--fleet", "--ttl", "12s", "deny port 2")
    assert first["id"] == same["id"] != longer["id"]
    assert len(await_agreement(a, b)) == 2
    wait_for(lambda: not web.reaches(1) and web.reaches(2), "the manual rule to expire", every=0.3)
    assert [rule["hits"] > 0 for rule in b.rules() if rule["port"] == 1] == [True]
    wait_for(lambda: a.rules() == b.rules() == [], "the idle rule to expire")
    await_fate(web, 1, True)


@pytest.mark.slow
def test_a_host_joins_with_its_rules_outlasts_a_wiped_etcd_and_leaves(etcd, member, native_vm):
    a, b = member("a", started=False), member("b")
    a.flags = []
    web = native_vm(a.start(), "web")
    a.protect(web, "web", "--mode", "enforce")
    assert [a.add_rule(rule) for rule in ("deny vm web port 1", "deny port 2")] == [1, 2]
    assert "no fleet" in refusal(a, "rule", "add", "--fleet", "deny") + refusal(
        a, "fleet", "status"
    )
    token = a.json("token", "issue", "web")["token"]
    a.configure(f'[Fleet]\nETCD = "{etcd.urls()}"\nhost_name = "a"')
    rules = await_agreement(a.connected(), b)
    assert sorted(scope for _, scope in rules.values()) == ["host", "vm"] and not web.reaches(1)
    assert b.json("token", "list") == [token] and b.json("vm", "set", "web")["settings"] == {
        "mode": "enforce"
    }

    etcd.wipe()
    wait_for(
        lambda: len([key for key in etcd.list() if "/rules/" in key]) == 2, "the rules to be back"
    )
    assert await_agreement(a, b) == rules and not web.reaches(2)

    twin = Member(etcd, "a").start()
    assert "another agent has this host's name" in twin.await_event("output-failed")["message"]
    twin.close()
    assert "would join again" in refusal(a, "fleet", "leave")
    assert "is alive" in refusal(b, "fleet", "remove", "a")
    a.config.write_text('[fleet]\nhost-name = "other"')
    assert "to rename it" in refusal(a, "config", "reload")
    a.configure("")
    wait_for(lambda: "no etcd is set" in a.attempt("doctor").stdout, "the complaint")
    assert a.json("fleet", "leave") == {"host": "a", "unsent": 0}
    assert (
        len(a.restart().rules()) == 2 and not web.reaches(1) and a.json("token", "list") == [token]
    )

    wait_for(lambda: b.hosts()["a"]["state"] == "away", "the lease to end", every=1)
    b("fleet", "remove", "a")
    wait_for(lambda: [rule["port"] for rule in b.rules()] == [1], "the host's own rule to go")
    assert list(b.hosts()) == ["b"]


def test_damaged_keys_are_skipped_and_reported(etcd, member, native_vm):
    a = member("a")
    web, mail = native_vm(a, "web"), native_vm(a, "mail")
    folder, good = f"{PREFIX}state/vms/{web.uuid}/", {"created": "2026-01-01T00:00:00Z", "by": "x"}
    for leaf, value in [
        ("rules/10000000000001", good | {"rule": "deny port 1"}),
        ("rules/10000000000002", good | {"rule": f"deny port 1 vm {mail.uuid}"}),
        ("rules/10000000000003", good | {"rule": f"deny port 1 vm {web.uuid}", "by": "\x1b[2J"}),
        (f"rules/{2**50}", good | {"rule": f"deny port 1 vm {web.uuid}"}),
        ("rules/\x1b[2J", []),
        ("settings/mode", {"value": "off", "by": "x"}),
        ("pause", {"until": 1}),
        ("rules/10000000000004", good | {"rule": f"deny port 2 vm {web.uuid}", "later": 1}),
    ]:
        etcd("put", folder + leaf, json.dumps(value))
    await_fate(web, 2, False)
    assert web.reaches(1) and mail.reaches(1) and len(a.rules()) == 1
    assert "is skipped" in a.attempt("doctor").stdout and "\x1b" not in a.log_text()


def test_records_stay_within_the_hosts_quota(etcd, member, native_vm):
    a = member("a")
    a.configure('[fleet]\nrecords-quota = "6KB"\n[brake]\nvms = 0')
    web = native_vm(a, "web")
    for n in range(2, 9):
        web.scan(a, f"198.51.100.{n}")
    shared = wait_for(lambda: a.json("incident", "list", "--fleet"), "incidents in etcd")
    assert len(a.json("incident", "list")) >= 7 > len(shared)
    assert 1000 < len(etcd("get", "--prefix", PREFIX + "records/")) <= 6000 + 2 * len(etcd.list())
    a.configure("[fleet]\nrecords-quota = 0")
    wait_for(lambda: not etcd.list("records/"), "the records to go")


def documented(name):
    """The manual's shell commands that start with this comment."""
    return re.search(rf"```sh\n(# {name}.*?)```", (REPO / "docs/fleet.md").read_text(), re.S)[1]


@pytest.fixture
def secured(network):
    authority = Authority()
    etcd, agents = Etcd(authority=authority), []

    def start(name, ca=authority, issuer=authority):
        certificate, key = issuer.issue(name)
        agents.append(Member(etcd, name))
        agents[-1].flags = ["--etcd", etcd.urls(), "--host-name", name, "--etcd-ca", ca.certificate]
        agents[-1].flags += ["--etcd-cert", certificate, "--etcd-key", key]
        return agents[-1].start()

    yield etcd, start
    for agent in agents:
        agent.close()
    etcd.stop()


@pytest.mark.slow
def test_the_manuals_roles_keep_a_host_to_its_own_vms(secured, native_vm):
    etcd, start = secured

    def follow(name, **variables):
        done = etcd.shell(documented(name), **variables)
        assert done.returncode == 0, done.stderr

    follow("Once")
    for host in ("a", "b", "admin"):
        follow("For each host", HOST=host)
    follow("For a host from which", HOST="admin")
    doubter, stranger = start("doubter", ca=Authority()), start("stranger", issuer=Authority())
    a, b, admin = (start(name).connected() for name in ("a", "b", "admin"))
    web, mail = native_vm(a, "web"), native_vm(b, "mail")
    follow("Before a VM", HOST="a", VM=web.uuid)
    rule = a.add_rule("deny vm web port 1")
    web.scan(a, "198.51.100.6")
    wait_for(lambda: etcd.list("records/vms/"), "its incident")
    wait_for(lambda: "vm web" in b("rule", "list"), "the rule, and the VM's name")

    for change in [
        ("rule", "del", rule),
        ("rule", "add", "allow vm web"),
        ("rule", "add", "--fleet", "--force", "deny"),
        ("pause", "web"),
        ("pause", "--fleet"),
        ("vm", "set", "web", "mode=observe"),
        ("token", "issue", "web"),
    ]:
        assert "permission denied" in refusal(b, *change), change
    certificate, key = b.flags[-3::2]
    for folder in (
        f"state/vms/{web.uuid}/",
        f"records/vms/{web.uuid}/",
        "state/hosts/a/",
        "state/all/",
    ):
        theft = etcd.shell(
            f"etcdctl put {PREFIX}{folder}x x", ETCDCTL_CERT=certificate, ETCDCTL_KEY=key
        )
        assert "permission denied" in theft.stderr
    assert not web.reaches(1)

    # A VM without a grant is protected all the same, and holds up no other change.
    generated = mail.scan(b, "198.51.100.7")
    assert "etcd refuses" in b.await_event("output-failed")["message"]
    assert not b.json("rule", "add", "deny port 2")["fleet"]["unsent"]
    follow("Before a VM", HOST="b", VM=mail.uuid)
    admin("rule", "add", "--fleet", "deny port 3")
    assert generated["id"] in await_agreement(a, b, admin)
    follow("After it has left", HOST="a", VM=web.uuid)
    a.configure("[fleet]\nrecords-quota = 0")
    wait_for(lambda: not etcd.list("records/hosts/a/"), "the records that it may delete to go")
    assert 'xfilter_output_failing{output="etcd-writes"} 0' in a("metrics")
    assert "permission denied" in refusal(a, "rule", "del", rule)

    assert "certificate" in doubter.await_event("output-failed")["message"]
    assert stranger.await_event("output-failed") and stranger.rules() == doubter.rules() == []


def test_bad_settings_are_refused_with_their_cause(agent, native, native_vm):
    for text, cause in [
        ('[fleet]\netcd = "etcd:2379"', "fleet.etcd: expected an address"),
        ('[fleet]\netcd = ["http://u:secret@e"]', "fleet.etcd: expected an address"),
        ('[fleet]\netcd = "http://127.0.0.1"\nca = "/ca"', "would not use the certificates"),
        ('[fleet]\ncertificate = "/crt"', "both the certificate"),
        ('[fleet]\nhost-name = "a/b"', "fleet.host-name"),
        ('[fleet]\nrecords-quota = "1GB"', "4MiB"),
        ('[owners]\nlisten = "127.0.0.1:1"', "over TLS alone"),
    ]:
        agent.config.write_text(text)
        assert cause in refusal(agent, "config", "reload"), text
    assert Agent().attempt("agent", "--etcd", "ftp://x").returncode == 2

    mail = native_vm(agent, "mail")
    for arguments, cause in [
        (["set", "web", "mode=observe"], "has no UUID"),
        (["set", "none", "mode=observe"], "no protected VM"),
        (["set", "mail", "mode=observe", "on-failure=ajar"], "on-failure: unknown variant"),
        (["set", "mail", "mode=observe\nbackend=helper"], "one line"),
        (["set", "mail", "backend=helper"], "depends on the host"),
        (["unset", "mail", "mode"], "no setting mode"),
    ]:
        assert cause in refusal(agent, "vm", *arguments), arguments
    assert agent.vm("mail")["settings"] == {}

    agent.config.write_text("")
    agent.add_rule("deny vm mail port 1")
    agent("vm", "set", "mail", f'never_block=["{HOST}"]', "portscan.action=alert")
    assert agent.restart().vm("mail")["policy"]["portscan"]["action"] == "alert" and mail.reaches(1)
    agent("vm", "unset", "mail", "NEVER-BLOCK")
    assert not mail.reaches(1)


def test_a_released_fleet_db_opens_whole(agent):
    agent.stop()
    shutil.rmtree(agent.state_dir)
    agent.state_dir.mkdir()
    with contextlib.closing(sqlite3.connect(agent.state_dir / "fleet.db")) as db:
        db.executescript((REPO / "tests/fixtures/fleet-1.sql").read_text())
    assert [
        (it["port"], it["vm"], it["hits"], *it["fleet"].values()) for it in agent.start().rules()
    ] == [
        (1, None, 0, "fleet", None, "root on hv2", False),
        (3, "web", 17, "vm", "hv2", "the agent on hv2", False),
        (4, None, 0, "host", "hv1", "root on hv1", True),
    ]
    assert agent.json("vm", "set", "web")["settings"] == {"mode": "observe"}
    assert [(it["vm"], it["label"]) for it in agent.json("token", "list")] == [("web", "ticket 7")]
    status = agent.json("fleet", "status")
    assert (status["paused_until"], status["hosts"][0]["unsent"]) == ("2999-01-01T00:00:00Z", 2)


def test_an_incident_keeps_its_rule_when_its_host_joins(agent, etcd, native_vm):
    vm = native_vm(agent, "web")
    old = vm.scan(agent, HOST)
    agent.configure(f'[fleet]\netcd = ["{etcd.urls()}"]')
    (rule,) = agent.rules()
    assert rule["id"] != old["id"]
    (incident,) = agent.json("incident", "list")
    assert (incident["rule"]["id"], incident["rule_ended"]) == (rule["id"], None)
    agent("rule", "del", rule["id"])
    assert agent.json("incident", "show", incident["id"])["rule_ended"]["how"] == "deleted"
