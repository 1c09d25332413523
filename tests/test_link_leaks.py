"""What a capture of the wire between two sites tells of their VMs."""

import itertools
import math
import socket
import time

import pytest
from lab import signals
from lab.cases import one_quick_row
from lab.signals import SIZE, TIMING, datagrams
from lab.sites import LINK
from lab.waiting import wait_for
from lab.wiretap import tapping, timed

pytestmark = pytest.mark.link
IP_MTU_DISCOVER = 10


@pytest.mark.slow
@pytest.mark.parametrize("code", [SIZE, TIMING], ids=["size", "timing"])
def test_a_signal_is_decoded_from_plain_esp(sites, code):
    sites.start_plain_esp()
    bits, start, capture = signals.transmit(sites, code, 300)
    assert all(packet.is_esp for packet in capture)
    right = signals.accuracy(bits, start, capture, code)
    print(f"{right:.1%} of the bits are decoded")
    assert right > 0.9


@pytest.mark.slow
# Fixed timing lets the host's timing error show, and a VM's own timing with it.
@pytest.mark.parametrize(
    ("code", "timing"),
    [(SIZE, "fixed"), (SIZE, "random"), (TIMING, "random")],
    ids=["size-fixed", "size-random", "timing-random"],
)
def test_a_signal_is_not_decoded_from_the_padded_link(sites, code, timing):
    sites.start_link(rate="2Mbit", timing=timing)
    bits, start, capture = signals.transmit(sites, code, 900)
    assert {(packet.is_esp, len(packet.packet)) for packet in capture} == {(True, 1500)}
    right = signals.accuracy(bits, start, capture, code)
    print(f"{right:.1%} of the bits are decoded; chance reaches {signals.chance(900):.1%}")
    assert right < signals.chance(900)


def send_with_varied_headers(sites):
    sender, receiver = datagrams(sites)
    with sender, receiver, tapping(sites.a) as capture:
        sent = []
        for tos, may_fragment, size in itertools.product((0, 0xB9, 2), (0, 2), (1, 300, 1300)):
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, tos)
            sender.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, may_fragment)
            sent.append(bytes([len(sent)]) * size)
            sender.send(sent[-1])
        time.sleep(1)
        assert [data for _, data in timed(receiver)] == sent
    return capture


@pytest.mark.slow
def test_plain_esp_shows_the_vms_dscp_ecn_and_flags(sites):
    sites.start_plain_esp()
    assert len({packet.marks for packet in send_with_varied_headers(sites)}) == 6


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("ipv6", "mode", "algorithms", "cell_bytes"),
    one_quick_row(
        (False, "transport", {}, 1500),
        (True, "transport", {}, 1500),
        (False, "tunnel", {}, 1500),
        (True, "tunnel", {"algorithms": "cbc"}, 1488),
    ),
)
def test_every_cell_looks_alike_and_they_come_at_the_rate(
    sites, ipv6, mode, algorithms, cell_bytes
):
    sites.add_states(ipv6, mode, **algorithms)
    sites.add_policies(ipv6, mode)
    sites.start_ends(ipv6, rate="1.2Mbit")
    sites.await_up()
    capture = send_with_varied_headers(sites)
    assert len({(packet.is_esp, packet.marks, len(packet.packet)) for packet in capture}) == 1
    assert capture[0].is_esp and len(capture[0].packet) == cell_bytes
    assert len(capture) / (capture[-1].time - capture[0].time) == pytest.approx(100, rel=0.2)
    status = sites.a.status()
    assert status["mode"] == {"bits_per_sec": 1_200_000, "cell_bytes": 1500}
    assert status["leak"]["bits_per_sec"] == 0 and 0.8 < status["overhead"] < 1
    assert all(error["bursts"] and error["mean_secs"] for error in status["timing_error"].values())
    assert "1.2 Mbit/s in cells of 1500 B" in sites.a.run("xfilter link status")
    exported = sites.a.run("xfilter link metrics")
    assert f'xfilter_link_rate_bytes_per_second{{link="{LINK}"}} 150000\n' in exported


@pytest.mark.slow
def test_the_mode_changes_in_a_capture_stay_within_the_budget(sites):
    budget, saved = 2, 4
    sites.start_link(rate="3Mbit", policy="on-demand", leak_budget=budget, saved_changes=saved)
    sender, receiver = datagrams(sites)
    with sender, receiver, tapping(sites.a) as capture:
        before = sites.a.counters()["mode_changes"]
        # It would like two changes in every five seconds, three times what it may have.
        for _ in range(12):
            for _ in range(200):
                sender.send(bytes(1400))
                time.sleep(0.004)
            time.sleep(4)
        status = sites.a.status()
    leak, seen = status["leak"], signals.modes(capture)
    print(*(f"{it.start - seen[0].start:5.1f} s {it[1]} B {it[2]:.0f}/s" for it in seen), sep="\n")
    changes = [mode.start for mode in seen[1:]]
    assert len(changes) > saved
    assert abs(len(changes) - (status["counters"]["mode_changes"] - before)) <= 1
    for (first, start), (last, end) in itertools.combinations(enumerate(changes), 2):
        assert last - first + 1 <= saved + (end - start + 0.2) / leak["secs_per_change"]
    # Each change picks a mode, and one of the slots of 0.2 s that a token takes to come.
    each = math.log2((leak["modes"] - 1) * leak["secs_per_change"] / 0.2)
    assert each / leak["secs_per_change"] < leak["bits_per_sec"] <= budget


def test_the_rate_rises_for_a_transfer_and_falls_after_it(sites):
    sites.start_link(rate="4Mbit", policy="on-demand", leak_budget=0.6)
    least = sites.a.status()["mode"]
    with tapping(sites.a) as capture:
        sites.transfer(500_000)
        wait_for(lambda: sites.a.status()["mode"] == least, "the rate to fall", every=0.5)
        time.sleep(0.2)
    sizes = [size for size, _ in itertools.groupby(len(packet.packet) for packet in capture)]
    assert least["bits_per_sec"] < 50_000 and 1500 in sizes and sizes[-1] == least["cell_bytes"]
    assert 0.5 < sites.a.status()["leak"]["bits_per_sec"] <= 0.6
