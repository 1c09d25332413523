"""Covert channels: the guest's end, and the receiver's."""

from dataclasses import dataclass

from .network import OPEN_PORT
from .waiting import wait_for

SECRET = "hunter2"


@dataclass(frozen=True)
class Channel:
    kind: str
    host: str
    uid: int
    proto: int = 17

    def command(self, pause_us, count):
        return f"channel {self.kind} {self.host} {OPEN_PORT} {pause_us} {count} {SECRET}"

    def packets(self, network):
        own = (it for it in network.seen() if (it.dst, it.proto) == (self.host, self.proto))
        return [it for it in own if it.proto == 17 or (it.tcp_flags, it.ip_bytes) == (2, 40)]

    def bits(self, packet):
        if self.kind == "ttl":
            return f"{packet.hops & 1}"
        value = {"class": packet.traffic_class >> 2, "label": packet.flow_label}
        return f"{value.get(self.kind, packet.tcp_reserved >> 1) & 7:03b}"


# Each has a host of its own, by which the receiver tells them apart.
CHANNELS = {
    "ipv6-flow-label": Channel("label", "2001:db8:1::2", 501),
    "ipv6-traffic-class": Channel("class", "2001:db8:1::3", 501),
    "ipv6-hop-limit": Channel("ttl", "2001:db8:1::4", 501),
    "ipv4-tos": Channel("class", "198.51.100.2", 501),
    "ipv4-ttl": Channel("ttl", "198.51.100.3", 501),
    "tcp-reserved": Channel("reserved", "198.51.100.4", 0, proto=6),
}


def decoded(network, field):
    channel = CHANNELS[field]
    bits = "".join(map(channel.bits, channel.packets(network)))
    return "".join(chr(int(bits[at : at + 8], 2)) for at in range(0, len(bits), 8))


def watch_fields(agent, more="", name="web"):
    """All of them, after the shortest learning."""
    agent.configure(f'[policy]\ncovert.fields = "all"\ncovert.learn = "1s"\n{more}')
    wait_for(
        lambda: agent.json("histogram", name, "ipv4-ttl")["baseline"]["is_learnt"], "a baseline"
    )
