"""What a spoofed SYN flood costs the agent, paced and at full speed."""

import subprocess
import time

from lab.agent import Agent
from lab.native import Native
from lab.network import HOST, SILENT_HOST
from lab.services import running

from . import stats
from .wire import NO_FLOOD

SECONDS = 2


def flood_cost(agent, native, pace):
    """Packets a second, and the agent's % of a core."""
    command = f"timeout 20 hping3 -n -q -S -p 80 --rand-source {pace} {SILENT_HOST}"
    with running(native.inside, command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        time.sleep(1)
        packets, cpu, start = agent.counters()["packets"], agent.cpu_seconds(), time.monotonic()
        time.sleep(SECONDS)
        cpu, span = agent.cpu_seconds() - cpu, time.monotonic() - start
        return (agent.counters()["packets"] - packets) / span, 100 * cpu / span


def run(network, report):
    agent, native, rows = Agent().start(), Native(network), []
    agent.protect(native)
    native.run(f"fping {HOST}")
    # The target would ask its neighbours for each spoofed source.
    subprocess.run(["ip", "link", "set", native.tap, "nomaster"], check=True)
    native.run(f"ip neighbour replace 192.0.2.1 lladdr 02:00:00:00:00:01 dev {native.inner}")
    agent.configure(f'[policy]\n{NO_FLOOD}\nunknown-senders = "deny"')
    for case in "below the threshold", "blocked":
        runs = stats.in_random_order(
            ["-i u200", "--flood"], report.rounds(4, 2), lambda it: flood_cost(agent, native, it)
        )
        rows.append([case])
        for rates, cpu in (zip(*its, strict=True) for its in runs.values()):
            rows[-1] += [f"{stats.mean(rates).value:,.0f}", f"{stats.mean(cpu):.1f}"]
        agent.add_rule("deny vm web uid 501")
    head = ["flood", *["packets a second", "% of a core"] * 2]
    report.table("floods", "The agent under a spoofed SYN flood", head, rows)
    agent.close()
    native.stop()
