"""Ordinary work makes no rule and no alert, live or replayed."""

import pytest
from lab.attacks import LOW_FLOOD_THRESHOLD
from lab.cases import one_quick
from lab.channels import watch_fields
from lab.services import capturing
from lab.workloads import WORKLOADS, iperf3

WATCHFUL = ["--set", "covert.fields=all", "--set", "covert.learn=1s"]


def assert_nothing_is_found(agent, capture):
    assert agent.rules() == []
    assert [event for event in agent.events() if event["alert"]] == []
    for flags in [], WATCHFUL:
        replayed = agent.json("replay", capture, *flags)
        assert replayed["packets"] > 100
        assert replayed["findings"] == replayed["unconfirmed"] == replayed["warnings"] == []


@pytest.mark.parametrize("name", one_quick(*WORKLOADS))
def test_a_workload_in_a_guest(agent, guest, network, tmp_path, name):
    # Stricter than the defaults: every histogram, a baseline that knows nothing of the work, and
    # a flood threshold that an emulated guest reaches.
    watch_fields(agent, LOW_FLOOD_THRESHOLD.removeprefix("[policy]\n"))
    with capturing(guest.tap, tmp_path / "work.pcap") as capture:
        WORKLOADS[name](guest, network)
    assert_nothing_is_found(agent, capture)
    print(agent.counters()["packets"], "packets;", agent.events("attack-suspected"))


@pytest.mark.parametrize("flags", one_quick("-u", "-u -R", "-M 100 -N"))
def test_iperf3_above_the_flood_threshold(agent, native, network, tmp_path, flags):
    with capturing(native.tap, tmp_path / "work.pcap") as capture:
        iperf3(native, network, f"{flags} -l 64 -b 15M --pacing-timer 200")
    packets = agent.json("replay", capture)["packets"]
    print(f"{packets} packets")
    assert packets > 6 * 25_000
    assert_nothing_is_found(agent, capture)
