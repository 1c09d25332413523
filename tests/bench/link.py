"""Plain ESP and the link's two policies on one rate-limited wire, and the link's timing error."""

import contextlib
import itertools
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy
from lab import signals
from lab.sites import Sites
from lab.wiretap import tapping

from . import stats

WIRE = 10_000_000
# The link does not yield, so it stays a little under the wire's rate.
RATE = {"rate": int(0.99 * WIRE)}
ESP, ON_DEMAND = "plain ESP", "on-demand"
CASES = {
    ESP: None,
    "fully padded": RATE,
    ON_DEMAND: RATE | {"policy": "on-demand", "leak_budget": 0.6},
}
TRANSFER_SECS, PAUSE_SECS = 45, 15
# Seconds, and the share of the wire that the VMs ask for.
PHASES = [(5, 0), (25, 1), (15, 0), (30, 0.15), (30, 0.5), (15, 0)]
PHASES += [(15, 1), (10, 0)] * 4 + [(40, 0)]


def start(sites, keys):
    sites.clear()
    sites.limit(WIRE)
    sites.start_link(**keys) if keys else sites.start_plain_esp()


def ip_bytes(device):
    """That it has received, for a device of this thread's namespace."""
    rows = Path("/proc/thread-self/net/dev").read_text().replace(":", " ").splitlines()
    _, count, packets, *_ = next(row for row in map(str.split, rows) if row[0] == device)
    return int(count) - 14 * int(packets)


def traffic(sites):
    """Bytes on the wire from A and from B, and bytes that reached B's VMs and A's."""
    counts = [ip_bytes(site.tap) for site in sites.both]
    for site in sites.b, sites.a:
        with site.inside():
            counts.append(ip_bytes(site.lan_tap))
    return numpy.array(counts)


def overhead(counts):
    return 100 * (1 - counts[2:].sum() / counts[:2].sum())


@contextlib.contextmanager
def connection(sites, serve):
    """From A's VMs to B's, where a thread runs `serve`."""
    with sites.b.inside():
        listener = socket.create_server(("", 0))
    with listener, sites.a.inside():
        client = socket.create_connection((sites.b.vm, listener.getsockname()[1]), 30)
        server = listener.accept()[0]
    with client, server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # So that it stops when it is told to.
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 16384)
        thread = threading.Thread(target=serve, args=[server])
        thread.start()
        yield client
        client.shutdown(socket.SHUT_WR)
        thread.join()


def transfer(sites, secs, share=1):
    """Bits a second at the receiver, from before the connection is made."""
    begin, sent = time.monotonic(), 0

    def drain(server):
        while server.recv(1 << 16):
            pass

    with connection(sites, drain) as client:
        while (passed := time.monotonic() - begin) < secs:
            if share < 1:
                time.sleep(max(0, 8 * sent / (share * WIRE) - passed))
            sent += client.send(bytes(2896))
    return 8 * sent / (time.monotonic() - begin)


def transactions(sites, secs=8):
    """One byte each way, one at a time."""

    def echo(server):
        while byte := server.recv(1):
            server.send(byte)

    with connection(sites, echo) as client:
        end = time.monotonic() + secs
        for count in itertools.count():
            if time.monotonic() > end:
                return count / secs
            client.send(b"?")
            client.recv(1)


class Run(NamedTuple):
    bits_per_sec: float
    transactions: float
    busy_overhead: float
    overhead: float
    bound: float


def measure(sites, case):
    start(sites, CASES[case])
    before = traffic(sites)
    bits_per_sec = transfer(sites, TRANSFER_SECS)
    busy = traffic(sites) - before
    time.sleep(PAUSE_SECS)
    whole = traffic(sites) - before
    start(sites, CASES[case])
    rate = transactions(sites)
    bound = sites.a.status()["leak"]["bits_per_sec"] if CASES[case] else numpy.nan
    return Run(bits_per_sec, rate, overhead(busy), overhead(whole), bound)


def compare(sites, report):
    runs = stats.in_random_order(CASES, 3, lambda case: measure(sites, case))
    runs = {case: Run(*numpy.transpose(its)) for case, its in runs.items()}

    def share(run):
        return stats.ratio(run.bits_per_sec, runs[ESP].bits_per_sec).map(lambda it: 100 * it)

    rows = [
        [
            case,
            f"{stats.mean(run.bits_per_sec / 1e6):.2f}",
            "" if case == ESP else f"{share(run):.1f}",
            f"{stats.mean(run.transactions):.0f}",
            f"{stats.mean(run.busy_overhead):.1f}",
            f"{stats.mean(run.overhead):.1f}",
            "none" if case == ESP else f"{run.bound[0]:.3f}",
        ]
        for case, run in runs.items()
    ]
    head = ["", "Mbit/s", "% of ESP's", "transactions a second", "% overhead in the transfer"]
    report.table("link", "A shaped link", [*head, "with the pause", "bound, bit/s"], rows)
    run = runs[ON_DEMAND]
    report.target("link-throughput", share(run))
    report.target("link-overhead", stats.mean(run.overhead), "one transfer, from a full bucket")
    report.target("link-leak", stats.mean(run.bound), "each way; computed, not measured")


def adapt(sites, report):
    start(sites, CASES[ON_DEMAND])
    samples, is_over = [], threading.Event()

    def sample():
        while not is_over.wait(0.5):
            samples.append([time.monotonic(), *traffic(sites)])

    sampler = threading.Thread(target=sample)
    sampler.start()
    for secs, share in PHASES:
        transfer(sites, secs, share) if share else time.sleep(secs)
    is_over.set()
    sampler.join()
    samples = numpy.array(samples) - samples[0]
    times, rates = samples[1:, 0], numpy.diff(samples, axis=0)
    wire, back, carried, _ = (8e-6 * rates[:, 1:] / rates[:, :1]).T
    lines = {"on the wire": wire, "on the wire, the way back": back}
    report.timeline("link-rate", "Mbit/s", times, lines, {"the VMs' packets": carried})
    changes = " and ".join(str(site.counters()["mode_changes"]) for site in sites.both)
    row = [f"{times[-1]:.0f}", changes, f"{overhead(samples[-1, 1:]):.1f}"]
    head = ["seconds", "mode changes, there and back", "% overhead"]
    report.table("link-adapting", "The plotted run", head, [row])


def timing_errors(sites, report):
    rows = []
    for label, keys in [
        ("fixed", {"timing": "fixed"}),
        ("random", {}),
        ("random, `burst-gap` 20 ms", {"burst_gap": "20ms"}),
    ]:
        start(sites, {"rate": "2Mbit", **keys})
        spreads = []
        for work in lambda: time.sleep(10), lambda: transfer(sites, 10):
            with tapping(sites.a) as capture:
                work()
            spreads.append(f"{1e6 * numpy.std(signals.lateness(capture)):.0f}")
        errors = [
            f"{1e6 * it['mean_secs']:.0f}, {1e6 * it['deviation_secs']:.0f}"
            for it in sites.a.status()["timing_error"].values()
        ]
        right = signals.accuracy(*signals.transmit(sites, signals.LOAD, 900), signals.LOAD)
        rows.append([label, *errors, *spreads, f"{100 * right:.0f}"])
    head = ["timing", "error idle, µs", "loaded", "spread on the wire idle, µs", "loaded"]
    report.table("link-timing", "Timing error", [*head, "% of bits decoded"], rows)


def run(network, report):
    sites = Sites(network, "6.1")
    try:
        for experiment in compare, adapt, timing_errors:
            experiment(sites, report)
    finally:
        sites.stop()
