"""What someone on the wire between two sites sees, and does."""

import contextlib
import socket
import struct
from typing import NamedTuple

from .network import (
    ETH_P_ALL,
    PACKET_IGNORE_OUTGOING,
    PACKET_STATISTICS,
    SO_RCVBUFFORCE,
    SOL_PACKET,
)

SO_TIMESTAMPNS = 35
ESP = 50


class Tapped(NamedTuple):
    """An IP packet."""

    time: float
    frame: bytes

    @property
    def packet(self):
        return self.frame[14:]

    @property
    def is_esp(self):
        return self.packet[9 if self.packet[0] >> 4 == 4 else 6] == ESP

    @property
    def marks(self):
        """The header's fields that could carry a signal."""
        packet = self.packet
        return packet[:2] + packet[6:9] if packet[0] >> 4 == 4 else packet[:4] + packet[7:8]


def timed(source):
    """All that a socket holds, with the kernel's times."""
    source.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            data, ((_, _, stamp),), *_ = source.recvmsg(10_000, 64)
            seconds, nanoseconds = struct.unpack("qq", stamp)
            yield seconds + nanoseconds / 1e9, data


def roomy(opened):
    """The kernel keeps what comes, so that no reader competes with the guests for a CPU."""
    opened.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 512 << 20)
    opened.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    return opened


@contextlib.contextmanager
def tapping(site):
    """Yields a list, which afterwards has what the site sent to other single hosts."""
    packets = []
    with roomy(socket.socket(socket.AF_PACKET, socket.SOCK_RAW)) as sniffer:
        sniffer.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        sniffer.bind((site.tap, ETH_P_ALL))
        yield packets
        for time, frame in timed(sniffer):
            is_neighbourly = frame[12:14] == b"\x86\xdd" and frame[20] == 58 and frame[54] > 127
            if frame[12:14] != b"\x08\x06" and not frame[0] & 1 and not is_neighbourly:
                packets.append(Tapped(time, frame))
        _, missed = struct.unpack("II", sniffer.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert not missed, "the wiretap overflowed"


def inject(site, frames):
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
        for frame in frames:
            sender.sendto(frame, (site.tap, 0))


def checksum(data):
    return (0xFFFF - int.from_bytes(data + b"\0" * (len(data) % 2)) % 0xFFFF).to_bytes(2)


def forge(site, source, protocol, payload):
    """Sends the site an IPv4 packet from `source`."""
    addresses = socket.inet_aton(source) + socket.inet_aton(site.address)
    start = struct.pack("!BxH4xBB", 0x45, 20 + len(payload), 64, protocol)
    ethernet = bytes.fromhex(site.mac.replace(":", "")) + b"\2\0\0\0\0\1\x08\x00"
    inject(site, [ethernet + start + checksum(start + addresses) + addresses + payload])


def claim_mtu(site, sent, mtu):
    """As a router would that could not pass `sent`."""
    rest = struct.pack("!2xH", mtu) + sent.packet[:28]
    forge(site, "192.0.2.1", socket.IPPROTO_ICMP, b"\3\4" + checksum(b"\3\4" + rest) + rest)
