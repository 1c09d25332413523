"""The datapath at the host's full speed: what passes, and what is dropped beside nftables."""

import random
import subprocess

from lab.network import EMPTY_NETWORK

from . import stats
from .wire import SYN, TCP, UDP, Wire, arrived, blast, packet

BURST = 2000
# What the host's own devices may say meanwhile.
CHATTER = 100


def passing(network, report):
    bare, protected = wires = [Wire(network), Wire(network).protect()]
    rows, rounds = [], report.rounds(200, 30)
    for name, proto in [("TCP", TCP), ("one-way UDP", UDP)]:
        packets = [packet(proto, f"{EMPTY_NETWORK}.1", (1024 + it, 443), 66) for it in range(16)]
        before = arrived()
        without, ours = blast(wires, packets, BURST, rounds)
        assert arrived() - before >= 2 * BURST * rounds
        rates = (f"{1e9 / stats.mean(times).value:,.0f}" for times in (without, ours))
        rows.append([name, *rates, f"{stats.difference(ours, without):.0f}"])
    head = ["66-byte frames", "unfiltered, a second", "no rules, a second", "ns added to each"]
    report.table("native", "A native sender's packets, through a bridge", head, rows)
    bare.close()
    protected.close()


def services(count):
    """Distinct hosts and ports."""
    return [(f"{EMPTY_NETWORK}.{1 + it % 250}", 1000 + 2 * (it // 250)) for it in range(count)]


def nftables(tap, denied):
    """Its quickest way to drop them and count each rule's hits: several rules become one set."""
    elements = ", ".join(f"{host} . {port}" for host, port in denied)
    matched = "ip daddr . th dport @denied"
    if len(denied) == 1:
        matched = "ip daddr {} th dport {} counter".format(*denied[0])
    script = f"""
        table netdev bench
        delete table netdev bench
        table netdev bench {{
            set denied {{ type ipv4_addr . inet_service; counter; elements = {{ {elements} }}; }}
            chain ingress {{
                type filter hook ingress device {tap} priority 0
                meta l4proto {{ tcp, udp }} {matched} drop
            }}
        }}"""
    subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)


def attack(proto, victims):
    return [
        packet(proto, host, (1024 + it, port), 66, SYN)
        for it, (host, port) in enumerate(random.choices(victims, k=20_000))
    ]


def dropping(network, report):
    theirs, ours = wires = [Wire(network), Wire(network).protect()]
    rows, ratios, rounds = [], {}, report.rounds(100, 15)
    for count, attacks in [
        (1, [("SYN flood", TCP, 1), ("UDP flood", UDP, 1)]),
        (10_000, [("SYN flood", TCP, 1), ("UDP flood", UDP, 1), ("scan of them all", TCP, 10_000)]),
    ]:
        denied = services(count)
        nftables(theirs.tap, denied)
        ours.agent.replace_rules(f"deny ip {host} port {port}" for host, port in denied)
        for name, proto, victims in attacks:
            before, dropped = arrived(), ours.agent.counters()["dropped"]
            times = blast(wires, attack(proto, denied[-victims:]), BURST, rounds)
            assert arrived() - before < CHATTER
            assert ours.agent.counters()["dropped"] - dropped == BURST * rounds
            case = f"{count:,} rule{'s' * (count > 1)}, {name}"
            ratios[case] = stats.ratio(*times)
            rates = (f"{1e9 / stats.mean(its).value:,.0f}" for its in times)
            rows.append([case, *rates, f"{ratios[case]:.2f}"])
    head = ["", "nftables", "xFilter", "ratio"]
    report.table("drops", "Packets dropped per CPU second", head, rows)
    worst = min(ratios, key=ratios.get)
    report.target("drops", ratios[worst], worst)
    subprocess.run(["nft", "delete", "table", "netdev", "bench"], check=True)
    theirs.close()
    ours.close()


def run(network, report):
    passing(network, report)
    dropping(network, report)
