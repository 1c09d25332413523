"""The journal of flow starts, and `xfilter lookup`."""

import signal
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from lab.network import HOST, HOST6, OPEN_PORT, SILENT_HOST
from lab.scans import opens
from lab.terminal import Terminal

ON = "[journal]\nenabled = true\n"
ABSENT = "198.51.100.99"


def now():
    return datetime.now(UTC)


def lookup(agent, address, since, *more):
    return agent.json("lookup", address, "--since", since.isoformat(), *more)


def test_a_flow_is_found_from_either_end(agent, guest, network):
    agent.configure(ON)
    denying = agent.add_rule("deny vm web port 9")
    assert opens(guest, 501)
    guest.run(f"stream udp {HOST} 9 1 1 0; ping -c1 {HOST}")
    agent.add_rule("deny vm web uid 666")
    assert opens(guest, 502, HOST6)
    syn = next(packet for packet in network.seen() if packet.dst_port == OPEN_PORT)

    def flows(*arguments):
        found = agent.json("lookup", *arguments)["flows"]
        return [
            (f["proto"], f["dst_port"], f["verdict"], f["rule"], f["sender"]["uid"]) for f in found
        ]

    first = [("tcp", OPEN_PORT, "pass", None, None)]
    others = [("udp", 9, "drop", denying, None), ("icmp", None, "pass", None, None)]
    in_tokyo = now().astimezone(ZoneInfo("Asia/Tokyo")).strftime("%b %d %I:%M:%S %p JST")
    assert flows(HOST, *in_tokyo.split()) == flows("--source", guest.address) == first + others
    assert flows(f"{guest.address}:{syn.src_port}", "--at", int(now().timestamp())) == first
    assert flows("198.51.100.0/24", "--port", OPEN_PORT) == first
    assert flows("--victim", HOST6) == [("tcp", OPEN_PORT, "pass", None, 502)]
    assert flows("--victim", guest.address) == flows("--source", HOST) == []

    earlier = agent.json("lookup", HOST, (now() - timedelta(hours=2)).isoformat())
    assert (earlier["status"], earlier["nearest"]["dst_port"]) == ("not-recording", OPEN_PORT)


def test_not_seen_is_told_from_not_recording(agent, guest):
    before = now()
    assert opens(guest, 501)
    assert lookup(agent, HOST, before)["status"] == "not-recording"
    assert "The journal is off" in agent("lookup", HOST, "now")
    assert not (agent.state_dir / "journal").exists()

    agent.configure(ON)
    start = now()
    assert opens(guest, 501)
    found = lookup(agent, ABSENT, start)
    assert (found["status"], found["vms"]) == ("not-seen", ["web"])
    assert lookup(agent, ABSENT, before)["status"] == "partly-recorded"
    assert lookup(agent, ABSENT, start, "--vm", "db")["status"] == "not-recording"

    # The kernel keeps what starts while the agent is away, but nobody vouches for that time.
    agent.stop(kill=True)
    away = now()
    assert opens(guest, 501, SILENT_HOST)
    (gap,) = lookup(agent.start(), ABSENT, start)["gaps"]
    assert datetime.fromisoformat(gap["since"]) < away < datetime.fromisoformat(gap["until"])
    assert [lookup(agent, host, start)["matches"] for host in (HOST, SILENT_HOST)] == [1, 1]

    start = now()
    assert opens(guest, 501)
    agent("vm", "unprotect", "web")
    assert lookup(agent, HOST, start)["matches"] == 1


def test_flows_that_come_too_fast_are_counted_and_leave_a_gap(agent, guest):
    agent.configure(f'{ON}[policy]\nignore = ["{SILENT_HOST}"]')
    start = now()
    agent.process.send_signal(signal.SIGSTOP)
    guest.run(f"flood udp {SILENT_HOST} 10000 5000 5000", 501)
    agent.process.send_signal(signal.SIGCONT)
    found, lost = lookup(agent, SILENT_HOST, start), agent.counters()["lost_flows"]
    assert lost > 0 and found["matches"] + lost == 5000
    found = lookup(agent, ABSENT, start)
    assert (found["status"], found["gaps"][0]["cause"]) == ("partly-recorded", "too-fast")


def test_an_ambiguous_zone_is_asked_about(agent):
    for time, words in [
        ("2026-01-10 12:00", "names no time zone"),
        ("2026-01-10 12:00 CST", "China"),
    ]:
        done = agent.attempt("lookup", HOST, time)
        assert done.returncode == 1 and words in done.stderr and "--zone" in done.stderr
        found = agent.json("lookup", HOST, time, "--zone", "-03:00", "--window", "1h")
        assert (found["since"], found["until"]) == ("2026-01-10T14:00:00Z", "2026-01-10T16:00:00Z")
    with Terminal(agent, "lookup", HOST, "2026-01-10 12:00") as terminal:
        terminal.await_text("which one does the ticket use?")
        terminal.type("IST", "Enter")
        assert "3. 2026-01-10T12:00:00+02:00 (IST, Israel)" in terminal.await_text(
            "which is meant?"
        )
        terminal.type("1", "Enter")
        assert "from 2026-01-10T06:25:00Z" in terminal.await_text("status 0")
    assert "yet to come" in agent.attempt("lookup", HOST, "2999-01-01 12:00 UTC").stderr
    assert agent.attempt("lookup", "example.org").returncode == 2
