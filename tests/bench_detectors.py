"""What floods cost the agent, and how slow a covert channel can be. `make bench` runs this."""

import statistics
import subprocess
import time

from lab.agent import Agent
from lab.channels import CHANNELS, watch_fields
from lab.guest import Guest, Shape
from lab.native import Native
from lab.network import HOST, SILENT_HOST, Network
from lab.services import capturing, running
from lab.waiting import wait_for
from lab.workloads import WORKLOADS

ROUNDS, SECONDS = 3, 3
PAUSES = range(1, 11)
# At the very limit, it depends on which bits fall into which window.
MARGIN = 0.8


def flood_cost(agent, native, pace):
    """Packets a second, and the agent's share of a core."""
    command = f"timeout 20 hping3 -n -q -S -p 80 --rand-source {pace} {SILENT_HOST}"
    with running(native.inside, command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        time.sleep(1)
        packets, cpu, start = agent.counters()["packets"], agent.cpu_seconds(), time.monotonic()
        time.sleep(SECONDS)
        cpu, span = agent.cpu_seconds() - cpu, time.monotonic() - start
        return (agent.counters()["packets"] - packets) / span, 100 * cpu / span


def floods(network):
    print(f"\nThe agent under a spoofed SYN flood (medians of {ROUNDS}, in turns)")
    print(f"{'':<28}{'packets/s':>10}{'CPU':>7}{'packets/s':>11}{'CPU':>7}  rate and CPU grow by")
    agent, native = Agent().start(), Native(network)
    agent.protect(native)
    native.run(f"fping {HOST}")
    # The target's sniffer has no room for them.
    subprocess.run(["ip", "link", "set", native.tap, "nomaster"], check=True)
    native.run(f"ip neighbour replace 192.0.2.1 lladdr 02:00:00:00:00:01 dev {native.inner}")
    unseen = "flood.packets-per-second.suspect = 100000000"
    agent.configure(f'[policy]\n{unseen}\nunknown-senders = "deny"')
    for case in "below the threshold", "under a rule with a sender":
        paces = ["-i u200", "--flood"]
        runs = [[flood_cost(agent, native, pace) for pace in paces] for _ in range(ROUNDS)]
        (slow, little), (fast, much) = (
            [statistics.median(run[pace][figure] for run in runs) for figure in (0, 1)]
            for pace in (0, 1)
        )
        print(f"{case:<28}{slow:>10.0f}{little:>6.1f}%{fast:>11.0f}{much:>6.1f}%", end="")
        print(f"  {fast / slow:.0f} and {much / little:.1f}")
        agent.add_rule("deny vm web uid 501")
    agent.close()
    native.stop()


def longest_pause(agent, guest, field):
    """The guest's real packets are replayed with longer and longer pauses between them."""
    channel, recorded, paced = CHANNELS[field], agent.folder / "recorded", agent.folder / "paced"
    with capturing(guest.tap, recorded, "-Q in ip6 or icmp or udp or tcp[13] = 2"):
        guest.run(f"ping -c 5 -A {channel.host}")
        guest.run(channel.command(2000, 400), channel.uid)

    def is_found(pause):
        subprocess.run(["editcap", "-S", f"-{pause}", recorded, paced], check=True)
        settings = ["--set", "covert.fields=all", "--set", "covert.learn=1s"]
        return field in [it["field"] for it in agent.json("replay", paced, *settings)["findings"]]

    return max(filter(is_found, PAUSES))


def channels(agent, guest):
    print("\nCovert channels at default thresholds: the longest pause between packets, in replay")
    pauses = {field: longest_pause(agent, guest, field) for field in CHANNELS}
    agent.protect(guest)
    watch_fields(agent)
    start, pids = time.time(), {}
    for field, channel in CHANNELS.items():
        pids[field] = guest.spawn(
            channel.command(int(pauses[field] * MARGIN * 1e6), 400), channel.uid
        ).pid
    took = {}

    def all_are_found():
        for event in agent.events("attack-confirmed"):
            assert event["sender"]["pid"] == pids[event["field"]], event
            took.setdefault(event["field"], time.time() - start)
        return len(took) == len(pids)

    wait_for(all_are_found, "every channel", timeout=900, every=2)
    for field, pause in pauses.items():
        print(f"{field:<20}{pause:>3} s; live at {pause * MARGIN:.1f} s, after {took[field]:.0f} s")
    guest.end_jobs()


def clean_traffic(agent, guest, network):
    print("\nOrdinary work with every histogram on, each against a baseline of an idle guest")
    for name, work in WORKLOADS.items():
        agent("vm", "forget", "web")
        watch_fields(agent)
        network.forget()
        before = agent.counters()["packets"]
        work(guest, network)
        time.sleep(2)
        inspections = len(agent.events("attack-suspected"))
        alerts = sum(event["alert"] for event in agent.events())
        packets = agent.counters()["packets"] - before
        print(f"{name:<14}{packets:>8} packets, {inspections} inspections, {alerts} alerts")
        guest.end_jobs()


def main():
    network = Network()
    floods(network)
    agent, guest = Agent().start(), Guest(network, Shape("6.1")).await_shell()
    channels(agent, guest)
    clean_traffic(agent, guest, network)
    agent.close()
    guest.stop()


if __name__ == "__main__":
    main()
