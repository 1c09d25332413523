"""A restart and a scrape on a host with many VMs, and how soon a new tap is filtered."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

from lab.agent import Agent
from lab.crowd import crowd
from lab.proxmox import Proxmox
from lab.waiting import wait_for

from . import stats

PORTS, QUICK_PORTS = (100, 500), (10, 50)


def seconds(action):
    start = time.monotonic()
    action()
    return time.monotonic() - start


def restart(agent):
    """From the signal until the exit, and until every VM is served."""
    start = time.monotonic()
    agent.stop()
    stopped = time.monotonic()
    # The list that this awaits has each thread's answer, which follows its first turn.
    agent.start()
    serving = time.monotonic()
    assert all(vm["ports"][0]["hook"] for vm in agent.json("vm", "list"))
    return stopped - start, serving - start


def many_ports(network, report):
    sizes, rows, means = report.rounds(PORTS, QUICK_PORTS), [], []
    with crowd(network, "6.1", sizes[-1]) as (_, ports):
        agent = Agent().start()
        # One QEMU would have to answer for every guest, one after another.
        agent.configure('[policy]\nintrospection = "off"')
        for size in sizes:
            with ThreadPoolExecutor(2) as pool:
                more = ports[len(agent.json("vm", "list")) : size]
                list(pool.map(lambda port: agent.protect(port, port.tap), more))
            runs = [(*restart(agent), seconds(lambda: agent("metrics"))) for _ in range(3)]
            means.append([stats.mean(column) for column in zip(*runs, strict=True)])
            rows.append([size, *(f"{it:.2f}" for it in means[-1])])
        agent.close()
    head = ["ports", "exit, s", "until all are served, s", "scrape, s"]
    report.table("restart", "A restart and a scrape", head, rows)
    report.target("restart", means[-1][1], f"with {sizes[-1]}" * (sizes != PORTS))


def window(agent, vm):
    """Milliseconds from the start of a QEMU, and so from before its tap, until that is filtered."""
    start = time.monotonic()
    pin = f"*/if{socket.if_nametoindex(vm.start('-S').tap)}/ingress"
    wait_for(lambda: any((agent.run_dir / "bpf").glob(pin)), "the filter", every=0.001)
    elapsed = time.monotonic() - start
    vm.stop()
    wait_for(lambda: agent.vm(vm.vmid)["phase"] == "stopped", "the VM to stop")
    return 1000 * elapsed


def new_taps(network, report):
    with Proxmox(network) as proxmox:
        agent, vm = Agent().start(), proxmox.create(101, "web", "6.1")
        agent("vm", "protect", vm.vmid)
        # The first also builds the guest's files.
        windows = [window(agent, vm) for _ in range(report.rounds(11, 4))][1:]
        agent.close()
    row = ["a Proxmox VM's QEMU is started", f"{stats.mean(windows):.0f}"]
    report.table("new-taps", "Until a new tap is filtered", ["from when", "ms"], [row])


def run(network, report):
    new_taps(network, report)
    many_ports(network, report)
