"""The ways to find a sender under Xen, side by side."""

import json
import re
import statistics
import time

from lab.network import HOST
from lab.scans import connections
from lab.xen import Dom0, Dom0Agent, Domain

from .targets import judged

PROCESSES, SOCKETS = 100, 200
WAYS = {
    "hypervisor": "in the hypervisor",
    "copied": "copy-based",
    "cached": "mapped, all cached",
    "uncached": "mapped, uncached",
}
BACKENDS = {"auto": "hypervisor", "agent": "mapped", "helper": "helper"}
ROUNDS, CONNECTIONS = 7, 60


def ways(domain, sender):
    rows = json.loads(domain.dom0.run(f"lookups compare web {sender}", timeout=1800))
    time_of = {
        (r["method"], r["way"], r["batch"]): statistics.median(r["microseconds"]) for r in rows
    }
    cases = [(method, batch) for method in ("tables", "traversal") for batch in (1, 32)]
    print(f"{'us per packet':<22}", *(f"{f'{method} x{batch}':>14}" for method, batch in cases))
    for way, name in WAYS.items():
        print(f"{name:<22}", *(f"{time_of[method, way, batch]:>14.0f}" for method, batch in cases))
    gains = [time_of[m, "uncached", b] / time_of[m, "hypervisor", b] for m, b in cases]
    print(f"{'uncached / hypervisor':<22}", *(f"{gain:>14.1f}" for gain in gains))
    print(
        f"{'share done in Xen':<22}",
        *(f"{r['in_xen']:>14.0%}" for r in rows if r["way"] == "hypervisor"),
    )
    print(f"{'at least 10':<22}", *(f"{judged(gain >= 10):>14}" for gain in gains))
    alone = time_of["traversal", "uncached", 1]
    batched, copied = (alone / time_of["traversal", way, 32] for way in ("uncached", "copied"))
    print(f"Over an uncached traversal: batching {batched:.1f} times, with copying {copied:.1f}")


def lookup_seconds(agent):
    metrics = agent("metrics")
    parts = (
        re.search(rf"lookup_duration_seconds_{part}\S* (\S+)", metrics) for part in ("sum", "count")
    )
    return [float(part[1]) for part in parts]


def live(domain):
    """Each connection has a new socket, so some of the pages that its lookup reads are new too."""
    agent, helper = Dom0Agent(domain.dom0).start(), domain.dom0.spawn("xfilter-helper")
    agent.add_rule(f"deny ip {HOST} uid 666")
    results = {backend: [] for backend in BACKENDS}
    for _ in range(ROUNDS):
        for backend, its_results in results.items():
            agent.configure(f'[policy]\nbackend = "{backend}"')
            assert agent.json("vm", "protect", "web")["kernel"]
            connections(domain, 501, 3)
            before, start = lookup_seconds(agent), time.monotonic()
            assert connections(domain, 501, CONNECTIONS)["opened"] == CONNECTIONS
            rate = CONNECTIONS / (time.monotonic() - start)
            seconds, count = (
                now - then for now, then in zip(lookup_seconds(agent), before, strict=True)
            )
            its_results.append((1e6 * seconds / count, rate))
    assert agent.events("helper-lost") == []
    print(f"{'held connections':<22}{'us per lookup':>15}{'(range)':>16}{'per second':>12}")
    for backend, its_results in results.items():
        times, rates = zip(*its_results, strict=True)
        spread = f"({min(times):.0f}-{max(times):.0f})"
        print(f"{BACKENDS[backend]:<22}{statistics.median(times):>15.0f}{spread:>16}", end="")
        print(f"{statistics.median(rates):>12.1f}")
    fastest = min(results, key=lambda backend: statistics.median(t for t, _ in results[backend]))
    print(f"The default is the fastest: {judged(fastest == 'auto')}")
    helper.stop()
    agent.stop()
    agent("detach")


def run(network, _):
    dom0 = Dom0(network, "6.1", patched=True)
    for kind in ["pv", "pvh"]:
        print(f"\n{kind.upper()} guest, {PROCESSES} processes and {SOCKETS} sockets", flush=True)
        domain = Domain(dom0, kind).create().await_shell()
        domain.run(f"hoard {PROCESSES // 2} 0; hoard 1 {SOCKETS}", timeout=600)
        sender = domain.youngest("hoard")
        domain.run(f"hoard {PROCESSES // 2} 0", timeout=600)
        ways(domain, sender)
        live(domain)
        domain.destroy()
    dom0.stop()
