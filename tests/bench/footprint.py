"""The agent's memory and CPU with many idle VMs. One real guest stands for all of them."""

import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.network import ip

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
    count, folder = report.rounds(PORTS, QUICK_PORTS), Path(tempfile.mkdtemp(prefix="ports-"))
    ports = [SimpleNamespace(tap=f"idle{it}", qmp=folder / str(it)) for it in range(count)]
    ip("".join(f"tuntap add {port.tap} mode tap\n" for port in ports))
    arguments = []
    for port in ports:
        arguments += ["-netdev", f"tap,id={port.tap},ifname={port.tap},script=no,downscript=no"]
        arguments += ["-netdev", f"hubport,id=to-{port.tap},hubid=0,netdev={port.tap}"]
        arguments += ["-qmp", f"unix:{port.qmp},server=on,wait=off"]
    guest = Guest(network, Shape("6.1", more=tuple(arguments))).await_shell()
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
    note = f"and in the kernel {maps:.1f} MB of maps and {programs:.2f} MB of programs"
    report.target("memory-vm", stats.difference(memory, base).map(lambda mb: mb / count), note)
    agent.close()
    empty.close()
    guest.stop()
    ip("".join(f"link delete {port.tap}\n" for port in ports))
