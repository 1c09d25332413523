"""Header histograms in eBPF, against a libpcap program that counts the same."""

import contextlib
import json
import signal
import subprocess
import time
from pathlib import Path

import numpy
from lab.network import EMPTY_NETWORK

from . import stats
from .wire import OBSERVER_CPU, TCP, UDP, Wire, blast, packet, program

FACTORS = ["eBPF", "large packets", "high rate", "large buffer", "batching"]
# The low and the high level of the last four.
SIZES, RATES, BUFFERS = (66, 1514), (20_000, 200_000), (64 << 10, 16 << 20)
BURST, BURSTS = 1000, 5
# Longer than libpcap's timeout.
SETTLE_SECONDS = 0.03


class Sniffed(Wire):
    @contextlib.contextmanager
    def sniffing(self, buffer_bytes, batches):
        command = ["taskset", "-c", OBSERVER_CPU, program("pcap_count", "-lpcap"), self.tap]
        command += [buffer_bytes, int(batches)]
        with subprocess.Popen(map(str, command), stdout=subprocess.PIPE) as self.sniffer:
            self.sniffer.stdout.readline()
            try:
                yield
            finally:
                time.sleep(SETTLE_SECONDS)
                self.sniffer.send_signal(signal.SIGINT)
            self.histograms = json.load(self.sniffer.stdout)

    def cpu_seconds(self):
        return int(Path(f"/proc/{self.sniffer.pid}/schedstat").read_text().split()[0]) / 1e9


def traffic(size):
    """Three TCP packets to each UDP one, in 16 flows."""
    host = f"{EMPTY_NETWORK}.1"
    return [
        packet(TCP if it % 4 else UDP, host, (1024 + it % 16, 443), size, number=it * 61)
        for it in range(BURST)
    ]


def counted(wire, field):
    return numpy.array([it["packets"] for it in wire.agent.json("histogram", "web", field)["bins"]])


def assert_both_count_the_same(sniffed, counting):
    with sniffed.sniffing(BUFFERS[1], True):
        blast([sniffed, counting], traffic(SIZES[0]), BURST, 1, RATES[0])
    for field, bins in sniffed.histograms.items():
        ours = counted(counting, field)
        assert list(ours) == bins[: len(ours)] and ours.sum() == sum(bins), field


def run(network, report):
    idle, counting = Wire(network).protect(), Wire(network).protect('covert.fields = "all"')
    bare, sniffed = Wire(network), Sniffed(network)
    wires = [bare, sniffed, idle, counting]
    counted(counting, "ipv4-ttl")
    assert_both_count_the_same(sniffed, counting)

    def measure(case):
        """Nanoseconds for libpcap, for the histograms and for all of xFilter, and what each saw."""
        large, fast, roomy, batches = case
        before = counted(counting, "ipv4-ttl").sum()
        with sniffed.sniffing(BUFFERS[roomy], batches):
            times = blast(wires, traffic(SIZES[large]), BURST, BURSTS, RATES[fast])
        pairs = [(1, 0), (3, 2), (3, 0)]
        costs = [numpy.median(numpy.subtract(times[it], times[base])) for it, base in pairs]
        seen = sum(sniffed.histograms["ipv4-ttl"]), counted(counting, "ipv4-ttl").sum() - before
        return *costs, *(packets / BURST / BURSTS for packets in seen)

    runs = stats.in_random_order(stats.combinations(FACTORS[1:]), report.rounds(12, 2), measure)
    runs = {case: numpy.transpose(its) for case, its in runs.items()}
    for wire in wires:
        wire.close()

    responses = {(ebpf, *case): runs[case][int(ebpf)] for ebpf in (False, True) for case in runs}
    analysis = stats.factorial(FACTORS, responses)
    report.effects(
        "capture-effects", "Observing packets", analysis, "adds ns a packet", "{:.0f}".format
    )
    rows, ratios, with_hook = [], {}, {}
    for fast, batches in stats.combinations(["high rate", "batching"]):
        pooled = numpy.hstack([its for case, its in runs.items() if case[1::2] == (fast, batches)])
        theirs, ours, whole, their_share, our_share = pooled
        case = f"{RATES[fast]:,} a second, {'in batches' if batches else 'one by one'}"
        ratios[case] = stats.ratio_of_means(ours, theirs)
        with_hook[case] = stats.ratio_of_means(whole, theirs)
        costs = (f"{stats.mean(it):.0f}" for it in (theirs, ours, whole))
        shares = f"{their_share.mean():.1%}, {our_share.mean():.1%}"
        rows.append([case, *costs, f"{ratios[case]:.2f}", shares])
    head = ["ns a packet", "libpcap", "histograms", "all of xFilter", "ratio", "seen by each"]
    report.table("capture", "Counting header fields", head, rows)
    worst = max(ratios, key=ratios.get)
    report.target("histograms", ratios[worst], f"{worst}; all of xFilter: {with_hook[worst]:.2f}")
