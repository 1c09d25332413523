"""The agent's memory and CPU with many idle VMs. One real guest stands for all of them."""

import time

from lab.agent import Agent
from lab.crowd import crowd

from . import costs, stats

PORTS, QUICK_PORTS = 200, 20
WINDOW_SECONDS = 5


def idle_window(agent):
    """Its % of a core, and then its megabytes."""
    cpu, start = agent.cpu_seconds(), time.monotonic()
    time.sleep(WINDOW_SECONDS)
    share = 100 * (agent.cpu_seconds() - cpu) / (time.monotonic() - start)
    return share, costs.resident_megabytes(agent)


def run(network, report):
    with crowd(network, "6.1", report.rounds(PORTS, QUICK_PORTS)) as (guest, ports):
        measure(guest, ports, report)


def measure(guest, ports, report):
    count = len(ports)
    agent, empty = Agent().start(), Agent().start()
    for port in ports:
        assert agent.protect(port, port.tap)["kernel"] == guest.release

    windows = range(report.rounds(12, 3))
    cpu, memory, base = zip(
        *((*idle_window(agent), costs.resident_megabytes(empty)) for _ in windows), strict=True
    )
    assert {vm["kernel"] for vm in agent.json("vm", "list")} == {guest.release}
    maps, programs = (megabytes / count for megabytes in costs.bpf_megabytes(agent))
    share = stats.mean(cpu).map(lambda share: share * PORTS / count)
    report.target("idle", share, f"scaled up from {count}" * (count != PORTS))
    report.target("memory-base", stats.mean(base))
    own = stats.difference(memory, base).map(lambda mb: mb / count)
    note = f"{own.value:.2f} in the agent, {maps:.2f} of maps and {programs:.2f} of programs"
    report.target("memory-vm", own.map(lambda mb: mb + maps + programs), note)
    agent.close()
    empty.close()
