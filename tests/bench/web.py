"""A web server's throughput under each treatment, and what each optimization does for it."""

import itertools

import numpy

from . import server, stats
from .lanes import CONTROL, DETECTING, UNFILTERED, Treatment, guest_with_lanes

PROCESSES, SOCKETS, RULES = 500, 500, 100
RULED = Treatment(f"{RULES} rules", has_rules=True)
INSPECTING = Treatment(
    f"{RULES} rules, inspection phase", has_rules=True, policy='slowscan.action = "off"'
)
HELD = Treatment(f"{RULES} rules, without the probe", has_rules=True, flags=("--lookup", "tables"))
DEVELOPING = Treatment(f"{RULES} rules, development mode", has_rules=True, uses_helper=True)
RAW = Treatment("the same, one against a raw socket", has_rules=True, flags=HELD.flags)
RAW_UNCACHED = Treatment(
    "the same without the decision cache",
    has_rules=True,
    flags=(*HELD.flags, "--without", "decision-cache"),
)
TARGETS = {"web": DETECTING, "web-rules": RULED, "web-inspection": INSPECTING}
VICTIMS = itertools.cycle(f"198.51.100.{host}" for host in range(200, 250))
FACTORS = ["decision cache", "optimized traversal", "hash tables", "inspector in the agent"]


def optimized(cache, traversal, tables, in_agent):
    switches = [(cache, "decision-cache"), (traversal, "optimized-traversal")]
    flags = [word for is_on, name in switches if not is_on for word in ("--without", name)]
    flags += ["--lookup", "tables" if tables else "traversal"]
    return Treatment(" ".join(flags), True, True, tuple(flags), uses_helper=not in_agent)


def lost_percent(runs, treatment):
    these, those = ([run.requests_per_second for run in runs[it]] for it in (treatment, UNFILTERED))
    return stats.ratio(these, those).map(lambda ratio: 100 * (1 - ratio))


def while_inspecting(client):
    """A scan that stops just past the threshold keeps the phase on for a while."""
    lane = client.lanes[INSPECTING]
    for _ in range(10):
        if lane.agent.vm()["phase"] != "inspection":
            lane.lead_to(victim := next(VICTIMS))
            lane.guest.run(f"nc -z {victim} 1-21", check=False)
        run = client.run(INSPECTING)
        if lane.agent.vm()["phase"] == "inspection":
            return run
    raise RuntimeError("the inspection phase does not last for a run")


def treatments(network, report):
    compared = [UNFILTERED, CONTROL, DETECTING, RULED, INSPECTING]
    compared += [HELD, RAW, RAW_UNCACHED, DEVELOPING]
    with guest_with_lanes(network, compared) as (guest, lanes):
        server.crowd(guest, PROCESSES, SOCKETS)
        server.serve(guest)
        raw = guest.spawn("ping -i 3600 127.0.0.1").pid
        for treatment, lane in lanes.items():
            first = [f"deny pid {raw}"] if treatment in (RAW, RAW_UNCACHED) else []
            lane.set_rules(server.rules(RULES, *first))

        def measure(client, treatment):
            return while_inspecting(client) if treatment == INSPECTING else client.run(treatment)

        alone, crowded = server.Client(network, lanes), server.Client(network, lanes, 8)
        runs = stats.in_random_order(
            compared, report.rounds(250, 15), lambda it: measure(alone, it)
        )
        busy = stats.in_random_order(
            compared, report.rounds(50, 6), lambda it: measure(crowded, it)
        )
        for it in (it for it in compared if it.has_rules):
            assert lanes[it].agent.senders_found() >= len(runs[it]) * alone.requests[it], it
    cpu = {it: stats.mean([run.cpu_microseconds for run in runs[it]]) for it in compared}
    rows = [
        [
            it.name,
            f"{numpy.mean([run.requests_per_second for run in runs[it]]):.0f}",
            *(f"{lost_percent(some, it):.1f}" * (it != UNFILTERED) for some in (runs, busy)),
            f"{cpu[it]:.0f}" * it.is_protected,
        ]
        for it in compared
    ]
    head = ["", "requests a second", "% lost", "% lost with 8 clients", "µs of CPU a request"]
    report.table("web", "ApacheBench on nginx", head, rows)
    for name, treatment in TARGETS.items():
        # The noise in the throughput itself is wider than the target.
        used = [run.cpu_microseconds for run in runs[treatment]]
        taken = [1e6 / run.requests_per_second for run in runs[UNFILTERED]]
        share = stats.ratio_of_means(used, taken).map(lambda ratio: 100 * ratio)
        report.target(name, share, f"{cpu[treatment].value:.0f} µs a request")


def optimizations(network, report):
    cases = {case: optimized(*case) for case in stats.combinations(FACTORS)}
    with guest_with_lanes(network, cases.values()) as (guest, lanes):
        server.crowd(guest, PROCESSES, 0)
        # The filter spares the traversal these sockets, as no rule names their owner.
        guest.run(f"hoard 1 {SOCKETS}", timeout=600)
        server.serve(guest)
        for lane in lanes.values():
            lane.set_rules(server.rules(RULES))
        client = server.Client(network, lanes)
        runs = stats.in_random_order(cases, 20, lambda case: client.run(cases[case]))
    for index, (name, unit) in enumerate([("throughput", "throughput"), ("cpu", "CPU a request")]):
        logarithms = {case: numpy.log([run[index] for run in its]) for case, its in runs.items()}
        report.effects(
            f"optimizations-{name}",
            f"The optimizations' effects on {unit}",
            stats.factorial(FACTORS, logarithms),
            f"multiplies {unit} by",
            lambda effect: f"{effect.map(numpy.exp):.2f}",
        )


def run(network, report):
    treatments(network, report)
    if not report.is_quick:
        optimizations(network, report)
