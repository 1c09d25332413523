"""Connections, small packets and bulk data that a guest or a native sender starts."""

import functools
import json
import socket
import subprocess
import time
from typing import NamedTuple

from lab.agent import Agent
from lab.initramfs import compile_program
from lab.native import Native
from lab.network import HOST
from lab.paths import REPO, SCRATCH
from lab.services import await_listener, running

from . import costs, stats
from .lanes import CONTROL, DETECTING, UNFILTERED, Treatment, guest_with_lanes
from .wire import NO_FLOOD

HELD = Treatment("each flow held", has_rules=True, flags=("--lookup", "tables"), policy=NO_FLOOD)
PROBED = Treatment("each flow probed", has_rules=True, policy=NO_FLOOD)
# A native sender has no queue for the probe to read.
NATIVE = [UNFILTERED, CONTROL, Treatment(DETECTING.name, policy=NO_FLOOD), HELD]
TREATMENTS = [*NATIVE, PROBED]
RULE = "deny uid 666"
QUIETLY = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
PORT, IPERF_PORT = 7000, 5201
CONNECTIONS = 100
# Of a full run, and of a quick one.
ROUNDS = {"connections": (150, 20), "small packets": (25, 3), "megabytes": (25, 3)}


class Run(NamedTuple):
    """Units of work, as the receiver counts them."""

    units: float
    seconds: float


def connections(listener, start, host):
    """One after the other, so that each waits for the whole of a hold."""
    finish = start(f"client {host} {PORT} {CONNECTIONS + 1} 0")
    listener.accept()[0].close()
    first = time.monotonic()
    for _ in range(CONNECTIONS):
        listener.accept()[0].close()
    seconds = time.monotonic() - first
    assert json.loads(finish())["opened"] == CONNECTIONS + 1
    return Run(CONNECTIONS, seconds)


def connections_made(report):
    return CONNECTIONS * report.rounds(*ROUNDS["connections"])


def iperf(network, start, host, flags, bytes_a_unit):
    with running(network.at_target, f"iperf3 -s -B {host}", **QUIETLY):
        await_listener(network.at_target, IPERF_PORT)
        result = json.loads(start(f"iperf3 -J -c {host} {flags}")())["end"]["sum_received"]
    return Run(result["bytes"] / bytes_a_unit, result["seconds"])


def workloads(network, listener):
    """Each takes a way to start a command at the sender, and the host to send to."""
    return {
        "connections": functools.partial(connections, listener),
        "small packets": lambda *way: iperf(network, *way, "-u -l 18 -b 0 -k 2000", 18),
        "megabytes": lambda *way: iperf(network, *way, "-n 20M", 1e6),
    }


def compare(report, sender, treatments, work, cpu_seconds):
    """Returns rows, and by workload the last treatment's share of the usual rate and its CPU."""
    rows, shares = [], {}
    for name, rounds in ROUNDS.items():

        def measure(treatment, name=name):
            cpu = cpu_seconds(treatment)
            units, seconds = work(name, treatment)
            return units / seconds, 1e6 * (cpu_seconds(treatment) - cpu) / units

        stats.in_random_order(treatments, 1, measure)
        runs = stats.in_random_order(treatments, report.rounds(*rounds), measure)
        rates, cpu = ({it: [run[at] for run in runs[it]] for it in runs} for at in (0, 1))
        cells = [f"{sender}: {name}", f"{stats.mean(rates[UNFILTERED]).value:,.0f}"]
        for it in treatments[1:]:
            share = stats.ratio(rates[it], rates[UNFILTERED]).map(lambda ratio: 100 * ratio)
            used = f"{stats.mean(cpu[it]).value:.3g} µs"
            cells.append(f"{share:.0f}" + f", {used}" * it.is_protected)
        rows.append(cells + [""] * (len(TREATMENTS) - len(treatments)))
        shares[name] = share, stats.mean(cpu[it])
    return rows, shares


def from_guest(network, report, works):
    with guest_with_lanes(network, TREATMENTS) as (guest, lanes):
        guest.provide("iperf3")
        for lane in lanes.values():
            lane.set_rules([RULE])

        def start(command):
            guest.send(command)
            return guest.result

        measured = compare(
            report,
            "guest",
            TREATMENTS,
            lambda name, it: works[name](start, lanes[it].peer),
            lambda it: lanes[it].cpu_seconds(),
        )
        for treatment in HELD, PROBED:
            assert lanes[treatment].agent.senders_found() > connections_made(report)
    return measured


def from_native(network, report, works):
    """Its flows are held and released like a guest's, but it has no kernel to look them up in."""
    senders = {treatment: Native(network) for treatment in NATIVE}
    agents = {treatment: Agent().start() for treatment in NATIVE if treatment.is_protected}
    for treatment, agent in agents.items():
        agent.configure(f"[policy]\n{treatment.policy}")
        agent.protect(senders[treatment])
    agents[HELD].add_rule(RULE)
    compile_program(SCRATCH / "native/client", REPO / "tests/guest/client.c")

    def work(name, treatment):
        def start(command):
            words = command.replace("client", f"{SCRATCH}/native/client").split()
            with senders[treatment].inside():
                process = subprocess.Popen(words, stdout=subprocess.PIPE)
            return lambda: process.communicate(timeout=60)[0]

        return works[name](start, HOST)

    def cpu_seconds(treatment):
        return costs.cpu_seconds(agents[treatment]) if treatment in agents else 0

    with costs.timing_programs():
        measured = compare(report, "native", NATIVE, work, cpu_seconds)
    assert agents[HELD].counters()["released"] > connections_made(report)
    for agent in agents.values():
        agent.close()
    for sender in senders.values():
        sender.stop()
    return measured


def run(network, report):
    with network.at_target():
        listener = socket.create_server(("", PORT), backlog=4096)
    with listener:
        listener.settimeout(30)
        rows, shares = from_guest(network, report, workloads(network, listener))
        rows += from_native(network, report, workloads(network, listener))[0]
    head = ["", "unfiltered, a second", *(it.name for it in TREATMENTS[1:])]
    report.table("traffic", "% of the unfiltered rate, and xFilter's CPU for each", head, rows)
    share, cpu = shares["connections"]
    report.target("connections", share)
    report.target("connection-cpu", cpu)
