"""The host's clock is set. libfaketime stands in for that, as the lab shares this machine's."""

import pytest
from lab.network import HOST
from lab.waiting import wait_for

LIBRARY = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1"


@pytest.fixture
def set_clock(agent):
    """Takes an offset such as +100d."""
    file, usual = agent.folder / "clock", agent.environment

    def set_clock(offset):
        file.with_suffix(".new").write_text(offset)
        file.with_suffix(".new").rename(file)

    set_clock("+0")
    agent.environment = usual | {
        "LD_PRELOAD": LIBRARY,
        "FAKETIME_TIMESTAMP_FILE": str(file),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }
    agent.restart()
    return set_clock


def records(agent):
    incidents = [incident["id"] for incident in agent.json("incident", "list")]
    flows = len(agent.json("lookup", HOST)["flows"])
    alerts = (agent.state_dir / "alerts.jsonl").read_text().count("attack-confirmed")
    return incidents, agent.json("audit")[0], flows, alerts, [rule["id"] for rule in agent.rules()]


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "across a restart"])
def test_a_clock_that_is_ahead_for_a_while_erases_nothing(agent, set_clock, native_vm, is_running):
    agent.configure("[journal]\nenabled = true")
    vm = native_vm(agent, "web")
    vm.scan(agent, HOST)
    agent("rule", "add", "deny port 1", "--ttl", "1h")
    agent("pause", "--for", "1h")
    before = wait_for(lambda: all(found := records(agent)) and found, "one of every record")

    if not is_running:
        agent.stop()
    set_clock("+100d")
    if not is_running:
        agent.start()
    event = agent.await_event("clock-stepped")
    assert event["alert"] and event["seconds"] == 100 * 86_400
    # A reload drops old records at once.
    agent("config", "reload")
    set_clock("+0")
    agent.await_event("clock-stepped", count=2)
    assert records(agent) == before and agent.vm()["paused_until"]


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "across a restart"])
def test_a_clock_that_is_set_back_prolongs_no_pause_or_ttl(agent, set_clock, native_vm, restarts):
    vm = native_vm(agent, "web")
    agent.add_rule("deny port 1")
    agent("rule", "add", "deny port 2", "--ttl", "5s")
    agent("pause", "--for", "5s")
    set_clock("-100d")
    if restarts:
        agent.restart()
    assert agent.await_event("clock-stepped")["seconds"] == -100 * 86_400
    agent.await_event("resumed", timeout=8)
    agent.await_event("rule-expired", timeout=3)
    assert not vm.reaches(1) and vm.reaches(2)

    agent.add_rule("deny port 3")
    set_clock("+0")
    agent.await_event("clock-stepped", count=2)
    agent("config", "reload")
    assert [act["action"] for act in agent.json("audit")].count("rule add") == 3
