"""What an operator learns after an attack: incidents, reports, top and metrics."""

import base64
import json
import re
from datetime import UTC, datetime
from html.parser import HTMLParser

from lab.network import HOST, HOST6, OPEN_PORT, SILENT_HOST
from lab.readers import metrics, tshark
from lab.scans import assert_scan_is_stopped, nmap, opens, scan_until_blocked
from lab.terminal import Terminal
from lab.waiting import wait_for

# It clears a terminal, ends a quoted string of either kind, and opens an HTML element.
HOSTILE = b"\x1b[2J\"'<q a=\n\\"
ESCAPED = r"\x1b[2J\x22'<q a=\x0a" + "\\"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_a_scan_leaves_an_incident_with_its_evidence(agent, guest, network, tmp_path):
    agent.configure("[journal]\nenabled = true")
    scanner, rule = scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)
    ticket = datetime.now(UTC).strftime("%d/%b/%Y:%H:%M:%S +0000")
    scanner.stop("KILL")
    agent("rule", "del", rule["id"])

    # It has to outlast the agent and the rule.
    header, row = map(str.split, agent.restart()("incident", "list").splitlines())
    expected = {"VM": "web", "DETECTOR": "portscan", "PID": str(scanner.pid), "UID": "501"}
    assert dict(zip(header, row, strict=True)).items() >= expected.items()
    sender = f'"nmap" (pid {scanner.pid}, uid 501)'
    shown = agent("incident", "show", 1, "--pcap", tmp_path / "capture")
    for part in (sender, rule["text"], "(threshold 20)", "(threshold 10)", "deleted at"):
        assert part in shown
    incident = agent.json("incident", "show", 1)
    assert incident["suspicion"]["count"] >= 20 and incident["confirmation"]["count"] >= 10
    assert incident["timeline"]["hits"][-1]["total"] == incident["hits"] > 0
    assert 30 <= incident["timeline"]["attempts"][-1]["total"] <= len(network.probed())

    fields = "frame.comment", "ip.dst", "tcp.dstport", "tcp.flags.syn", "frame.time_epoch"
    packets = tshark(tmp_path / "capture", *fields, "_ws.malformed")
    assert 10 < len(packets) == incident["packets"] <= 160
    decided = datetime.fromisoformat(incident["time"]).timestamp()
    for comment, host, port, syn, time, malformed in packets:
        assert sender in comment and (host, malformed) == (HOST, None) and syn in ("1", "True")
        assert abs(float(time) - decided) < 60
        assert comment.endswith("dropped") or (HOST, int(port)) in network.probed()
    assert {packet[0].split()[-1] for packet in packets} == {"passed", "dropped"}

    assert sender in agent("lookup", HOST, ticket)
    found = agent.json("lookup", HOST, ticket, "--limit", 9999)
    passed = {(f["dst"], f["dst_port"]) for f in found["flows"] if f["verdict"] == "pass"}
    assert passed == network.probed() and [one["id"] for one in found["incidents"]] == [1]
    assert {f["rule"] for f in found["flows"] if f["verdict"] == "drop"} == {rule["id"]}
    assert {one["sender"]["pid"] for one in found["senders"]} == {None, scanner.pid}

    page = Page(agent("incident", "report", 1))
    assert {"svg", "path"} <= page.tags and not page.tags & {"script", "link", "img", "iframe"}
    assert f"ps -fww -p {scanner.pid}" in page.text and "The block ended" in page.text
    (link,) = (value for name, value in page.attributes if name in ("href", "src"))
    assert base64.b64decode(link.split("base64,")[1]) == (tmp_path / "capture").read_bytes()


def test_a_capture_holds_no_payload_and_no_bystander(agent, guest, tmp_path):
    guest.spawn(f"flood udp {SILENT_HOST} 7 1 1000 20", 502)
    scanner, _ = scan_until_blocked(agent, guest, f"flood udp {SILENT_HOST} 100 900 900 10", 501)
    agent("incident", "show", 1, "--pcap", tmp_path / "capture")
    packets = tshark(tmp_path / "capture", "frame.comment", "frame.len", "frame.cap_len")
    assert len(packets) > 10
    assert all(f"pid {scanner.pid}," in one[0] and one[1:] == ["43", "42"] for one in packets)
    # Without the journal, the incident is still found.
    found = agent.json("lookup", f"{SILENT_HOST}:999", "now")
    assert (found["status"], found["incidents"][0]["pid"]) == ("not-recording", scanner.pid)
    assert agent.json("lookup", HOST, "now")["incidents"] == []


def test_the_summary_and_the_metrics_count_blocks_and_would_be_blocks(agent, guest, network):
    assert_scan_is_stopped(agent, guest, nmap("-sT", HOST6))
    agent.protect(guest, "web", "--mode", "observe")
    guest.run(f"flood tcp {HOST} 1 200 200 5", 502)
    wait_for(lambda: agent.observed()[0:1] and agent.observed()[0]["hits"], "a would-be block")

    (row,) = agent.json("summary", "--since", "7d")
    assert (row["vm"], row["detector"], row["blocked"], row["would_block"]) == (
        "web",
        "portscan",
        1,
        1,
    )
    assert row["dropped"] > 0 and row["would_drop"] > 0
    assert agent.json("summary", "--until", "1h") == agent.json("summary", "--vm", "db") == []
    second = agent.json("incident", "list")[1]
    assert (second["outcome"], second["reason"], second["uid"]) == (
        "would-block",
        "observe mode",
        502,
    )
    assert "Nothing was blocked" in agent("incident", "report", second["id"])

    samples, counters = metrics(agent("metrics")), agent.counters()
    for name, labels, least in [
        ("verdicts_total", 'verdict="pass",', len(network.probed())),
        ("verdicts_total", 'verdict="drop",', row["dropped"]),
        ("lookups_total", "", 20),
        ("incidents_total", 'detector="portscan",outcome="would-block",', 1),
    ]:
        assert samples[f'xfilter_{name}{{{labels}vm="web"}}'] >= least
    assert samples['xfilter_lookup_duration_seconds_count{vm="web"}'] == counters["lookups"]
    assert counters["packets"] == counters["passed"] + counters["dropped"] + counters["shed"]


def test_a_hostile_name_stays_text_everywhere(agent, guest, tmp_path):
    agent.configure("[journal]\nenabled = true")
    octal = "".join(f"\\{byte:03o}" for byte in HOSTILE)
    guest.run("rm -rf /tmp/odd; mkdir /tmp/odd")
    guest.run(f"""cp $(which flood) "/tmp/odd/$(printf '{octal}')" """)
    scanner, _ = scan_until_blocked(agent, guest, f"/tmp/odd/* tcp {HOST} 1 5000 5000 10", 501)

    commands = [["ps", "web"], ["sockets", "web"], ["events"], ["incident", "list"]]
    commands += [["incident", "show", 1], ["lookup", HOST, "now"]]
    commands += [["explain", "web", f"{HOST}:1", "--pid", scanner.pid]]
    for command in commands:
        text = agent(*command)
        assert ESCAPED in text and text.replace("\n", "").isprintable()
        assert json.dumps(ESCAPED)[1:-1] in agent(*command, "--json")
    assert agent.json("incident", "show", 1)["comm"] == ESCAPED
    page = Page(agent("incident", "report", 1))
    assert ESCAPED in page.text and "q" not in page.tags
    agent("incident", "show", 1, "--pcap", tmp_path / "capture")
    assert ESCAPED in tshark(tmp_path / "capture", "frame.comment")[0][0]
    assert not any("[2J" in name for name in metrics(agent("metrics")))
    alerts = wait_for(lambda: (agent.state_dir / "alerts.jsonl").read_text(), "the alert")
    assert json.loads(alerts.splitlines()[0])["sender"]["comm"] == ESCAPED
    assert "\x1b" not in agent.log.read_text()

    with Terminal(agent, "top", size=(160, 24)) as terminal:
        assert terminal.await_text(ESCAPED).startswith("xFilter")


def test_top_shows_rates_and_rules_and_outlives_the_agent(agent, guest):
    agent.add_rule("deny vm web port 9")
    agent.add_rule("deny vm db port 10")
    guest.spawn(f"stream udp {HOST} 9 1 100000 10", 501)
    assert opens(guest, 501) and agent.json("top")["vms"][0]["dropped_per_sec"] > 0
    with Terminal(agent, "top", size=(80, 24)) as terminal:
        dropping = r"web +enforce +detection +[1-9]\d* +[1-9].*\n1 +manual +[1-9].*port 9 vm web"
        wait_for(lambda: re.search(dropping, terminal.screen(), re.S), "top to show the drops")
        assert "vm db" in terminal.screen()
        terminal.type("Down")
        assert "vm db" not in terminal.await_text("Rules of web")
        agent.stop()
        terminal.await_text("cannot reach the agent")
        agent.start()("pause", "web")
        terminal.await_text("paused")
        terminal.type("q")
        assert "xFilter" not in terminal.await_text("status 0")


def test_explain_agrees_with_what_happens(agent, guest):
    def explain(*flags, host=HOST):
        answer = agent.json("explain", "web", f"[{host}]:{OPEN_PORT}", *flags)
        return answer["verdict"], answer["rule"] and answer["rule"]["id"]

    agent.configure(f'[policy]\nnever-block = ["{SILENT_HOST}"]')
    deny = agent.add_rule("deny vm web uid 502 initiated")
    allow = agent.add_rule(f"allow ip {HOST6} uid 502")
    for uid, host, expected in [
        (501, HOST, ("pass", None)),
        (502, HOST, ("drop", deny)),
        (502, HOST6, ("pass", allow)),
        (502, SILENT_HOST, ("pass", None)),
    ]:
        assert explain("--uid", uid, host=host) == expected
        assert opens(guest, uid, host) == (expected[0] == "pass")
    assert "never blocks" in agent("explain", "web", f"{SILENT_HOST}:1", "--uid", 502)
    assert f"overrules  {deny}: deny" in agent("explain", "web", f"[{HOST6}]:1", "--uid", 502)
    assert f"for other senders  {deny}: deny" in agent("explain", "web", f"{HOST}:1")
    assert explain("--uid", 502, "--accepted") == explain("--unknown-sender") == ("pass", None)

    # A generated rule is tied to one process, which only the guest can tell from another.
    neighbour = guest.spawn("sleep 600", 501)
    scanner, rule = scan_until_blocked(agent, guest, f"flood tcp {HOST} 1 5000 5000 10", 501)
    assert explain("--pid", scanner.pid) == explain("--unknown-sender") == ("drop", rule["id"])
    assert explain("--pid", neighbour.pid) == explain("--pid", 99999, "--uid", 7) == ("pass", None)
    assert explain("--pid", 99999) == explain("--uid", 501) == explain() == ("depends", None)
    agent("pause")
    assert explain("--pid", scanner.pid) == ("would-drop", rule["id"])


def test_explain_takes_nothing_that_is_not_given_for_no_match(agent, guest):
    def explain():
        return agent.json("explain", "web", f"{HOST}:443", "--uid", 33)

    rule = agent.add_rule("deny uid 33 cgroup /php")
    assert (explain()["verdict"], "cgroup" in explain()["reason"]) == ("depends", True)
    guest.run("mkdir -p /sys/fs/cgroup/php")
    guest.spawn("sh -c 'echo $$ >/sys/fs/cgroup/php/cgroup.procs; exec as 33 sleep 600'")
    wait_for(lambda: explain()["verdict"] == "drop", "the user's one process to be looked at")
    assert explain()["rule"]["id"] == rule
    guest.spawn("sleep 600", 33)
    wait_for(lambda: explain()["verdict"] == "depends", "a process that the rule spares")
    assert "2, of which 1 are denied" in explain()["notes"][0]
