"""How slow a covert channel can be and still be found, and the false alarms on ordinary work."""

import subprocess
import time

from lab.agent import Agent
from lab.channels import CHANNELS, watch_fields
from lab.guest import Guest, Shape
from lab.services import capturing
from lab.waiting import wait_for
from lab.workloads import WORKLOADS

PAUSES = range(1, 11)
# At the very limit, it depends on which bits fall into which window.
MARGIN = 0.8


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


def channels(agent, guest, report):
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
    rows = [[it, f"{s} s", f"{s * MARGIN:.1f} s", f"{took[it]:.0f} s"] for it, s in pauses.items()]
    head = ["field", "longest pause", "live pause", "reported after"]
    report.table("channels", "Covert channels at default thresholds", head, rows)
    guest.end_jobs()


def clean_traffic(agent, guest, network, report):
    rows = []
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
        rows.append([name, f"{packets:,}", inspections, alerts])
        guest.end_jobs()
    head = ["work", "packets", "inspections", "alerts"]
    report.table("clean", "Ordinary work with every histogram on", head, rows)


def run(network, report):
    agent, guest = Agent().start(), Guest(network, Shape("6.1")).await_shell()
    with network.sniffing():
        channels(agent, guest, report)
        clean_traffic(agent, guest, network, report)
    agent.close()
    guest.stop()
