"""The programs' time per packet under BPF_PROG_TEST_RUN, beside the floor program's."""

import json

from lab.kernels import output
from lab.paths import PER_PACKET

from . import stats

FLOOR = "the floor program"
ONE, MANY = ", 1 rule", ", 10,000 rules"
UNTARGETED = ["idle, TCP, every histogram"]


def run(_, report):
    times = dict(json.loads(output(PER_PACKET, str(report.rounds(200, 30)))))
    floor = times.pop(FLOOR)

    def nanoseconds(samples):
        return f"{stats.mean(samples).value:.0f}"

    plain = {it: stats.ratio(times[it], floor) for it in times if not it.endswith((ONE, MANY))}
    rows = [[it, nanoseconds(times[it]), f"{ratio:.2f}"] for it, ratio in plain.items()]
    head = ["", "ns", "over the floor"]
    report.table("packets", "Per packet", head, [[FLOOR, nanoseconds(floor), ""], *rows])
    worst = max(plain.keys() - UNTARGETED, key=plain.get)
    report.target("packet", plain[worst], worst)

    cases = [case.removesuffix(ONE) for case in times if case.endswith(ONE)]
    ratios = {it: stats.ratio(times[it + MANY], times[it + ONE]) for it in cases}
    rows = [
        [it, nanoseconds(times[it + ONE]), nanoseconds(times[it + MANY]), f"{ratio:.2f}"]
        for it, ratio in ratios.items()
    ]
    report.table("rules", "Per packet", ["ns", "1 rule", "10,000 rules", "ratio"], rows)
    worst = max(ratios, key=ratios.get)
    report.target("rules", ratios[worst], worst)
