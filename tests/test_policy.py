"""The configuration, observe mode and pauses, on real traffic."""

import json
import re
import signal
from collections import Counter
from pathlib import Path

from lab.agent import Agent
from lab.network import HOST, HOST6, OPEN_PORT, SILENT_HOST
from lab.paths import REPO
from lab.scans import assert_scan_is_stopped, connections, nmap, opens, scan_until_blocked
from lab.waiting import wait_for

SYN = 0x02


def scan_unhindered(guest, host, ports=300, uid=501, rate=200):
    """Returns the scanner, whose every probe has arrived."""
    scanner = guest.spawn(nmap(f"-sT --min-rate {rate} --max-retries 0", host, f"1-{ports}"), uid)
    scanner.wait()
    assert guest.network.probed() == {(host, port) for port in range(1, ports + 1)}
    return scanner


def test_the_shipped_file_holds_only_settings_that_exist(tmp_path):
    shipped = REPO / "dom0-agent/packaging/xfilter.toml"
    (tmp_path / "all").write_text(re.sub(r"(?m)^#(?=\S)", "", shipped.read_text()))
    defaults, example = (
        Agent().json("config", "check", file)["policy"] for file in (shipped, tmp_path / "all")
    )
    changed = {key for key in defaults if defaults[key] != example[key]}
    assert changed == {"mode", "never-block", "listed"}
    assert example["listed"] == defaults["listed"] | {"private-networks": ["10.20.0.0/16"]}


def test_a_bad_file_is_refused_and_the_running_one_stays(agent, guest):
    agent.configure(f'[vm.web]\nnever-block = ["{HOST}"]')
    agent.add_rule("deny vm web")
    agent.config.write_text('[vm.web]\nmode = "observe"\non-failure = "ajar"')
    cause = 'vm."web".on-failure: unknown variant `ajar`, expected `open` or `closed`'
    for command in ("reload", "check"):
        done = agent.attempt("config", command)
        assert done.returncode == 1 and cause in done.stderr
    agent.process.send_signal(signal.SIGHUP)
    assert cause in agent.await_event("config-refused", count=2)["message"]
    assert cause in agent.attempt("agent").stderr and cause in agent.attempt("doctor").stdout
    agent.config.unlink()
    assert "cannot read" in agent.attempt("config", "reload").stderr
    assert (opens(guest, 501), opens(guest, 501, HOST6)) == (True, False)

    agent.config.write_text('[vm.web]\nmode = "observe"')
    agent.process.send_signal(signal.SIGHUP)
    agent.await_event("config-reloaded", count=2)
    assert opens(guest, 501, HOST6)


def test_reloading_leaves_no_gap(agent, guest, network):
    agent.add_rule("deny vm web uid 666")
    guest.spawn(f"stream udp {HOST} 9 1 100000 1", 666)
    client = guest.spawn(f"client {HOST} {OPEN_PORT} 100000 1", 501)
    for n in range(1, 100):
        agent.configure(f'[policy]\nignore = ["203.0.113.{n}"]\nnever-block = ["port {100 + n}"]')
    report = json.loads(client.stop())
    assert report["opened"] > 10 and report["lost"] == 0
    assert network.probed() == set() and agent.rules()[0]["hits"] > 100


def test_observing_records_the_rule_and_enforcing_makes_it(agent, unprotected):
    guest = unprotected
    assert agent.protect(guest, "web", "--mode", "observe")["mode"] == "observe"
    guest.network.forget()
    bystander = guest.spawn(f"client {HOST} {OPEN_PORT} 5000 20", 502)
    scanner = scan_unhindered(guest, HOST, ports=1000)
    retried = json.loads(bystander.stop())["lost"]
    # An emulated guest can stall for a second and repeat a SYN, which then arrives twice.
    to_service = (p for p in guest.network.seen() if p.dst_port == OPEN_PORT)
    syns = Counter(p.src_port for p in to_service if p.tcp_flags == SYN)
    assert syns and sum(count > 1 for count in syns.values()) >= retried
    event = agent.await_event("rule-observed")
    assert (event["rule"]["pid"], event["rule"]["ip"]) == (scanner.pid, HOST), agent.events()
    assert agent.rules() == [] and agent.counters()["held"] == agent.counters()["dropped"] == 0

    (recorded,) = agent.restart().observed()
    assert recorded["text"] == event["rule"]["text"] and recorded["hits"] > 0
    assert agent.vm()["mode"] == "observe"
    assert agent.protect(guest)["mode"] == "enforce"
    assert_scan_is_stopped(agent, guest)


def test_a_pause_blocks_nothing_and_ends_by_itself(agent, guest):
    agent.add_rule("deny vm web uid 666")
    agent("pause", "web", "--for", "2h")
    assert agent.restart().vm()["paused_until"] and opens(guest, 666)
    agent("resume", "web")
    assert not opens(guest, 666)

    agent("pause", "--for", "3s")
    assert opens(guest, 666)
    agent.await_event("resumed", count=2)
    assert not opens(guest, 666)


def test_a_reload_names_the_settings_that_a_command_overrides(agent, native_vm):
    native_vm(agent, "web")
    assert agent.json("vm", "protect", "web", "--mode", "observe")["mode"] == "observe"
    agent("vm", "set", "web", "cpu-percent=20")
    agent.config.write_text('[vm.web]\nmode = "enforce"\ncpu-percent = 30\non-failure = "closed"')
    done = agent.attempt("config", "reload")
    assert "2 of its settings do not apply" in done.stdout and "in force" not in done.stdout
    for undo in re.findall("undo that with: xfilter (.*)", done.stderr):
        agent(*undo.split())
    assert "is in force" in agent("config", "reload") and agent.vm()["mode"] == "enforce"


def test_a_duration_that_could_be_months_is_refused(agent, native_vm):
    native_vm(agent, "web")
    agent.config.write_text('[history]\nmax-age = "3M"\nmax-size = "64M"')
    for command in [
        ["rule", "add", "deny port 1", "--ttl", "1M"],
        ["pause", "--for", "1M"],
        ["vm", "set", "web", "rule-lifetime=1M"],
        ["config", "check"],
        ["config", "reload"],
    ]:
        done = agent.attempt(*command)
        assert done.returncode and "minutes or months" in done.stderr, command
        assert "max-size" not in done.stderr
    assert agent.rules() == []
    # An earlier release took such a file.
    assert "history.max-age" in agent.restart().await_event("error")["message"]


def test_ignored_and_never_blocked_destinations(agent, guest):
    agent.configure(f"""
        [policy]
        never-block = ["{HOST6} port {OPEN_PORT}"]
        [vm."w*"]
        ignore = ["198.51.100.128/25"]
    """)
    agent.add_rule("deny vm web uid 666")
    guest.network.forget()
    scan_unhindered(guest, SILENT_HOST)
    assert agent.events("attack-suspected") == []
    assert (opens(guest, 666, SILENT_HOST), opens(guest, 666, HOST6)) == (False, True)


def test_unknown_senders_can_be_denied(agent, guest, network):
    # Two raw sockets fit each of these packets, so the tables name neither holder.
    agent.restart("--lookup", "tables")
    agent.add_rule("deny vm web proto icmp uid 666")
    guest.spawn(f"ping -i 0.1 -c 600 {HOST}")
    guest.spawn(f"ping -i 0.1 -c 600 {SILENT_HOST}")
    wait_for(lambda: agent.counters()["unknown_senders"] > 5, "unknown senders")
    assert agent.rules()[0]["hits"] == 0
    agent.configure('[policy]\nunknown-senders = "deny"')
    assert "100% packet loss" in guest.run("ping -c 1 -W 1 198.51.100.9", check=False)
    assert agent.rules()[0]["hits"] > 0 and opens(guest, 501)


def test_with_introspection_off_no_memory_is_open_and_headers_still_stop_a_scan(
    agent, guest, network
):
    def open_memory():
        fds = (fd.readlink() for fd in Path(f"/proc/{agent.process.pid}/fd").iterdir())
        return [path for path in fds if path.name == "mem"]

    assert open_memory()
    agent.configure('[vm.web]\nintrospection = "off"')
    assert "introspection off" in agent.attempt("ps", "web").stderr
    _, rule = scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)
    assert rule["unattributed"] and rule["pid"] is None and len(network.probed()) <= 100
    assert not open_memory() and agent.events("header-only") == []
    agent.configure("")
    wait_for(lambda: agent.vm()["kernel"], "the kernel to be recognised again")


def test_a_router_only_raises_alerts_and_keeps_manual_rules(agent, guest):
    agent.configure('[vm.web]\npreset = "router"')
    agent.add_rule(f"deny ip {HOST6}")
    guest.network.forget()
    scan_unhindered(guest, SILENT_HOST)
    assert agent.await_event("attack-confirmed")["sender"] is None
    assert "router preset" in agent.await_event("rule-observed")["message"]
    assert len(agent.rules()) == 1 and agent.counters()["held"] == 0
    assert connections(guest, 501, 1, HOST6)["lost"] == 1


def test_a_new_allow_lifts_the_generated_rule(agent, guest, network):
    _, rule = scan_until_blocked(agent, guest, nmap("-sT --min-rate 100", HOST), 501)
    done = agent.attempt("rule", "add", "allow vm web uid 501")
    assert f"lifted rule {rule['id']}" in done.stderr
    assert [later["action"] for later in agent.restart().rules()] == ["allow"]
    wait_for(lambda: len(network.probed()) > 300, "the scan to go on")


def test_falling_back_to_headers_raises_an_alert(agent, unprotected):
    agent.restart("--no-discovery").protect(unprotected)
    event = agent.await_event("header-only")
    assert event["alert"] and "no stored profile" in event["message"]
    assert "header rules only" in agent("doctor")
