"""A link between two sites, on a wire that reorders, loses, repeats and lies."""

import itertools
import socket
import struct
import threading
import time

import pytest
from lab.cases import one_quick
from lab.network import ip
from lab.signals import datagrams
from lab.sites import LINK, PORT
from lab.waiting import wait_for
from lab.wiretap import claim_mtu, forge, inject, tapping, timed

pytestmark = pytest.mark.link
SHUFFLE = "delay 20ms 20ms"


def numbers_that_arrive(sites, count, disturbance, size=1200, pause=0.005):
    sender, receiver = datagrams(sites)
    with sender, receiver:
        sites.a.disturb(disturbance)
        for number in range(count):
            sender.send(number.to_bytes(2) * (size // 2))
            time.sleep(pause)
        arrived = []
        while time.sleep(0.7) or (more := [data for _, data in timed(receiver)]):
            arrived += more
    assert all(data == data[:2] * (size // 2) for data in arrived)
    return [int.from_bytes(data[:2]) for data in arrived]


@pytest.mark.slow
def test_plain_esp_passes_reordering_on(sites):
    sites.start_plain_esp()
    arrived = numbers_that_arrive(sites, 200, SHUFFLE)
    assert arrived != sorted(arrived) == list(range(200))


def test_reordered_and_repeated_cells_are_not_visible_behind_the_receiver(sites):
    sites.start_link(rate="3Mbit", reorder_wait="400ms", queue_delay="2s")
    assert numbers_that_arrive(sites, 200, f"{SHUFFLE} duplicate 10%") == list(range(200))
    counters = sites.b.counters()
    assert counters["reordered_cells"] > 50 and counters["stale_cells"] > 10


@pytest.mark.slow
@pytest.mark.parametrize("policy", [{}, {"policy": "on-demand", "leak_budget": 0.6}], ids=str)
def test_data_arrives_intact_under_loss(sites, policy):
    sites.start_link(rate="4Mbit", **policy)
    sites.each(lambda site: site.disturb("loss 3% corrupt 1%"))
    sites.transfer(1_500_000)
    assert sites.b.counters()["lost_cells"] > 10


@pytest.mark.slow
def test_a_lost_cell_takes_its_whole_window_with_it(sites):
    sites.start_link(rate="3Mbit", blur="32ms", queue_delay="2s")
    # They queue up, so each cell has one.
    arrived = numbers_that_arrive(sites, 400, "loss 4%", size=1370, pause=0.003)
    runs = [after - before - 1 for before, after in itertools.pairwise(arrived[20:])]
    lost = [run for run in runs if run]
    assert lost and min(lost) >= 8, lost
    assert sites.b.counters()["blurred_cells"] > 2 * sites.b.counters()["lost_cells"]


@pytest.mark.parametrize("signal", one_quick("KILL", "TERM"))
def test_a_transfer_outlasts_the_peers_restart_and_nothing_leaves_bare(sites, signal):
    sites.start_link(rate="2Mbit")

    def restart():
        wait_for(lambda: sites.b.counters()["delivered_bytes"] > 50_000, "the transfer to start")
        sites.b.stop_link(signal)
        sites.a.await_state("no-peer")
        left.append(sites.b.run(f"xfilter link status {LINK}", check=False))
        sites.b.start_link()

    left, restarter = [], threading.Thread(target=restart)
    with tapping(sites.a) as sent, tapping(sites.b) as answered:
        restarter.start()
        sites.transfer(400_000)
        restarter.join()
    assert {"KILL": "dead", "TERM": "no link"}[signal] in left[0]
    assert sites.a.counters()["sessions"] == 2
    assert all(packet.is_esp for packet in sent + answered)
    # The errors for the closed port, which quote decrypted cells.
    assert any(len(packet.packet) != 1500 for packet in answered)


@pytest.mark.slow
def test_a_wire_that_is_cut_one_way_is_told_at_both_ends_and_mends(sites):
    sites.start_link(rate="1Mbit")
    sites.a.disturb("loss 100%")
    sites.a.await_state("no-peer", "is heard, but does not hear")
    sites.b.await_state("no-peer", "no cell from")
    sites.a.disturb(None)
    sites.await_up()
    sites.transfer(50_000)


@pytest.mark.slow
def test_a_host_that_misses_cells_says_so(sites):
    sites.start_link(rate="1Mbit")
    sites.a.run(f"kill -STOP {sites.a.job.pid}; usleep 400000; kill -CONT {sites.a.job.pid}")
    assert sites.a.await_state("up", "has not kept the rate")["counters"]["missed_cells"] > 20


@pytest.mark.slow
def test_replayed_cells_deliver_nothing_even_to_a_receiver_that_has_restarted(sites):
    sites.start_link(rate="1Mbit")
    sender, receiver = datagrams(sites)
    with sender, receiver:
        with tapping(sites.a) as recording:
            sender.send(b"pay")
            wait_for(lambda: list(timed(receiver)), "the datagram")
            time.sleep(0.3)
        for restarted in [None, sites.a, sites.b]:
            if restarted:
                restarted.stop_link()
                restarted.start_link()
                sites.await_up()
            enough = sites.b.counters()["stale_cells"] + len(recording)
            inject(sites.b, [packet.frame for packet in recording])
            wait_for(lambda n=enough: sites.b.counters()["stale_cells"] >= n, "the replay")
            sender.send(b"live")
            assert [data for _, data in wait_for(lambda: list(timed(receiver)), "it")] == [b"live"]


@pytest.mark.slow
def test_bare_cells_are_not_read_and_bad_ones_are_only_counted(sites):
    sites.start_link(rate="1Mbit")
    sites.a.stop_link()
    sites.b.await_state("no-peer")
    before = sites.b.counters()["received_cells"]
    forge(
        sites.b, sites.a.address, socket.IPPROTO_UDP, struct.pack("!HHHH", PORT, PORT, 9, 0) + b"x"
    )
    # None has the right version by chance.
    junk = "head -c 1000 /dev/urandom | tr '\\1' x"
    junk += f" | /opt/nc -u -q0 -p {PORT} {sites.b.address} {PORT}"
    sites.a.run(f"for i in $(seq 10); do {junk}; done")
    wait_for(lambda: sites.b.counters()["bad_cells"] >= 10, "the bad cells")
    assert sites.b.counters()["received_cells"] == before + 10
    sites.a.start_link()
    sites.await_up()
    sites.transfer(50_000)


@pytest.mark.slow
def test_the_path_mtu_takes_few_values_and_the_vms_see_none_of_them(sites):
    sites.start_link(rate="1Mbit")

    def cells():
        with tapping(sites.a) as capture:
            time.sleep(0.3)
        return capture

    def await_cells(size):
        wait_for(lambda: {len(it.packet) for it in cells()} == {size}, f"cells of {size} bytes")
        assert numbers_that_arrive(sites, 5, None, size=1472) == list(range(5))

    claim_mtu(sites.a, cells()[0], 1459)
    await_cells(1400)
    claim_mtu(sites.a, cells()[0], 1399)
    await_cells(552)
    sites.a.ip("route flush cache")
    time.sleep(2)
    await_cells(552)
    assert sites.a.status()["path_mtu"] == 552
    assert " mtu 1500 " in sites.a.ip(f"link show {LINK}")


@pytest.mark.slow
def test_vms_can_be_bridged_into_it(sites):
    sites.start_link(rate="2Mbit")
    for site, other in sites.ways:
        site.ip(f"route del {other.lan}", "link add br0 up type bridge")
        site.ip("link set eth1 master br0", f"link set {LINK} master br0")
        with site.inside():
            ip(f"route add {other.vm} dev {site.lan_tap} proto 99\n")
    sites.transfer(200_000)
