"""How long a change of the rules takes, on a full host and with networks that nest deeply."""

import time

from lab.agent import Agent
from lab.crowd import crowd

from . import costs, stats

FEW_PORTS = 2
FLAT = [f"deny ip 10.{it // 250}.{it % 250}.1 port {1000 + it}" for it in range(10_000)]
NESTED = [
    *(f"deny ip 2001:db8::/{length} port 1" for length in range(32, 52)),
    *(f"deny ip 2001:db8::/52 port {2 * port}" for port in range(1, 1001)),
    *(f"deny ip 2001:db8::{host:x} port 3" for host in range(1000)),
]


def seconds(work):
    start = time.monotonic()
    work()
    return time.monotonic() - start


def adding(agents, report):
    """`agents` are by their number of ports."""
    ports = iter(range(1, 1000))
    for agent in agents.values():
        agent.replace_rules(FLAT)

    def add(count):
        return seconds(lambda: agents[count].add_rule(f"deny port {next(ports)}"))

    times = stats.in_random_order(agents, report.rounds(20, 5), add)
    rows = [
        [count, f"{stats.mean(times[count]).map(lambda it: 1000 * it):.0f}", megabytes(agent)]
        for count, agent in agents.items()
    ]
    head = ["ports", "ms", "agent's MB"]
    report.table("adding", "One rule added to 10,000 host-wide ones", head, rows)
    report.target("adding", stats.ratio(times[max(agents)], times[FEW_PORTS]), f"on {max(agents)}")


def megabytes(agent):
    return f"{costs.resident_megabytes(agent):.0f}"


def importing(port, report):
    def measure(name):
        agent = Agent().start()
        agent.protect(port, port.tap)
        taken = seconds(lambda: agent.replace_rules(sets[name]))
        peak = costs.peak_megabytes(agent)
        agent.close()
        return taken, peak

    sets = {"10,000 flat": FLAT, "2,020 nested": NESTED}
    runs = stats.in_random_order(sets, report.rounds(8, 3), measure)
    times = {name: [taken for taken, _ in its] for name, its in runs.items()}
    rows = [
        [name, f"{stats.mean(times[name]):.2f}", f"{max(peak for _, peak in its):.0f}"]
        for name, its in runs.items()
    ]
    report.table("importing", "An import", ["rules", "seconds", "agent's peak MB"], rows)
    report.target("nested", stats.ratio(*reversed(times.values())))


def run(network, report):
    count = report.rounds(200, 20)
    with crowd(network, "6.1", count + FEW_PORTS) as (_, ports):
        importing(ports[0], report)
        agents = {FEW_PORTS: Agent().start(), count: Agent().start()}
        for at, port in enumerate(ports):
            agents[FEW_PORTS if at < FEW_PORTS else count].protect(port, port.tap)
        adding(agents, report)
        for agent in agents.values():
            agent.close()
