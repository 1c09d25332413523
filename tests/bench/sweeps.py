"""Web throughput as processes, sockets and rules grow, with and without the optimizations."""

from . import server, stats
from .lanes import UNFILTERED, guest_with_lanes
from .web import lost_percent, optimized

LINES = {
    "hash tables, cache": optimized(True, True, True, True),
    "optimized traversal, cache": optimized(True, True, False, True),
    "full traversal, cache": optimized(True, False, False, True),
    "optimized traversal": optimized(False, True, False, True),
    "full traversal": optimized(False, False, False, True),
}
STEPS = {"processes": [1, 250, 500], "sockets": [2, 250, 500], "rules": [1, 50, 100]}


def run(network, report):
    panels = {grown: {line: {} for line in LINES} for grown in STEPS}
    with guest_with_lanes(network, [UNFILTERED, *LINES.values()]) as (guest, lanes):
        for grown, count in ((axis, step) for axis in STEPS for step in STEPS[axis]):
            size = {"processes": 1, "sockets": 0, "rules": 1} | {grown: count}
            guest.end_jobs()
            server.crowd(guest, size["processes"], size["sockets"])
            server.serve(guest)
            for lane in lanes.values():
                lane.set_rules(server.rules(size["rules"]))
            runs = stats.in_random_order(
                lanes, report.rounds(15, 3), server.Client(network, lanes).run
            )
            for line, treatment in LINES.items():
                panels[grown][line][count] = lost_percent(runs, treatment)
    report.plot("web-sweeps", "web throughput lost, %", panels)
    head = ["", *(f"{counts[-1]} {grown}" for grown, counts in STEPS.items())]
    rows = [[it, *(f"{panels[x][it][STEPS[x][-1]]:.0f}" for x in STEPS)] for it in LINES]
    report.table("web-sweeps", "Web throughput lost, %", head, rows)
