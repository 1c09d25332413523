"""How long `vm protect` takes for a small guest and a large one."""

import time

from lab.agent import Agent
from lab.guest import Guest, Shape

from . import stats


def run(network, report):
    guests = [Guest(network, Shape("6.1", memory_mib=mib)).await_shell() for mib in (512, 16384)]
    for guest in guests:
        guest.monitor("stop")
    resident, agent = {guest: guest.resident_bytes() for guest in guests}, Agent().start()

    def measure(guest):
        start = time.monotonic()
        assert agent.protect(guest)["kernel"] == guest.release
        took = time.monotonic() - start
        agent("vm", "unprotect", "web")
        return 1000 * took

    times = stats.in_random_order(guests, report.rounds(9, 3), measure)
    rows = [
        [
            f"{it.shape.memory_mib:,} MiB",
            f"{stats.mean(its):.0f}",
            it.resident_bytes() - resident[it],
        ]
        for it, its in times.items()
    ]
    head = ["guest", "ms", "bytes that its resident memory grew by"]
    report.table("recognition", "vm protect, until the kernel is recognised", head, rows)
    agent.close()
    for guest in guests:
        guest.stop()
