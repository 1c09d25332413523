"""The lab's bridge, and the one host on it that guests send to."""

import contextlib
import ctypes
import os
import socket
import struct
import subprocess
import threading
from typing import NamedTuple

from .waiting import wait_for

BRIDGE = "lab0"
# The target owns whole networks. These hosts reset what is closed...
HOST, HOST6 = "198.51.100.1", "2001:db8:1::1"
# ...and these answer on the open port alone.
SILENT_HOST, SILENT_HOST6 = "198.51.100.254", "2001:db8:1::254"
OPEN_PORT = 8080
# No host of these networks is there.
EMPTY_NETWORK, EMPTY_NETWORK6 = "203.0.113", "2001:db8:2::"

CLONE_NEWNET = 0x40000000
ETH_P_ALL, ETH_P_UNUSED = 3, 0x88B5
SO_RCVBUFFORCE = 33
SOL_PACKET, PACKET_STATISTICS, PACKET_IGNORE_OUTGOING = 263, 6, 23
libc = ctypes.CDLL(None, use_errno=True)

TARGET_SETUP = f"""
link set lo up
link set target0 up
address add 192.0.2.1/24 dev target0
address add 2001:db8::1/64 dev target0 nodad
route add local 198.51.100.0/24 dev lo
route add local 2001:db8:1::/64 dev lo
route add blackhole {EMPTY_NETWORK}.0/24
route add blackhole {EMPTY_NETWORK6}/64
"""
TARGET_FIREWALL = f"""
table inet silence {{
    chain input {{
        type filter hook input priority 0
        th dport {OPEN_PORT} accept
        ip daddr {SILENT_HOST} drop
        ip6 daddr {SILENT_HOST6} drop
    }}
}}
"""


def ip(commands):
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)


def checked(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Seen(NamedTuple):
    """A packet that reached the target."""

    src: str
    dst: str
    proto: int
    src_port: int
    dst_port: int
    tcp_flags: int
    tcp_reserved: int
    traffic_class: int
    hops: int
    flow_label: int
    ip_bytes: int


def read_frame(frame):
    ethertype, packet = frame[12:14], frame[14:]
    if ethertype == b"\x08\x00" and not struct.unpack_from("!H", packet, 6)[0] & 0x1FFF:
        family, proto, src, dst = socket.AF_INET, packet[9], packet[12:16], packet[16:20]
        transport, header = packet[4 * (packet[0] & 15) :], (packet[1], packet[8], 0)
        size = int.from_bytes(packet[2:4])
    elif ethertype == b"\x86\xdd":
        family, proto, src, dst = socket.AF_INET6, packet[6], packet[8:24], packet[24:40]
        first, size = int.from_bytes(packet[:4]), 40 + int.from_bytes(packet[4:6])
        transport, header = packet[40:], (first >> 20 & 0xFF, packet[7], first & 0xFFFFF)
    else:
        return None
    src_port, dst_port, flags = struct.unpack_from("!HH8xH", transport.ljust(14, b"\0"))
    src, dst = socket.inet_ntop(family, src), socket.inet_ntop(family, dst)
    flags = flags if proto == socket.IPPROTO_TCP else 0
    return Seen(src, dst, proto, src_port, dst_port, flags & 0xFF, flags >> 8 & 0xF, *header, size)


class Namespace:
    def __init__(self):
        self._own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        checked(libc.unshare(CLONE_NEWNET))
        self._other = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        checked(libc.setns(self._own, CLONE_NEWNET))
        self.path = f"/proc/{os.getpid()}/fd/{self._other}"

    @contextlib.contextmanager
    def entered(self):
        """Sockets and processes made inside belong to it."""
        checked(libc.setns(self._other, CLONE_NEWNET))
        try:
            yield
        finally:
            checked(libc.setns(self._own, CLONE_NEWNET))


class Network:
    def __init__(self):
        if "XFILTER_LAB_KERNELS" not in os.environ or socket.if_nameindex() != [(1, "lo")]:
            raise RuntimeError("this is not the lab's own network namespace; run make test")
        self._target = Namespace()
        ip(
            f"link add {BRIDGE} type bridge mcast_snooping 0\nlink set {BRIDGE} up\n"
            f"link add uplink0 type veth peer target0 netns {self._target.path}\n"
            f"link set uplink0 master {BRIDGE} up\n"
        )
        self._seen = []
        self._hosts = 10
        self.bytes_received = 0
        with self.at_target():
            ip(TARGET_SETUP)
            subprocess.run(["nft", "-f", "-"], input=TARGET_FIREWALL, text=True, check=True)
            self._sniffer = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            options = {"family": socket.AF_INET6, "dualstack_ipv6": True, "backlog": 4096}
            tcp = socket.create_server(("", OPEN_PORT), **options)
            self._udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
        self._sniffer.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 512 << 20)
        self._sniffer.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
        self._sniffer.setblocking(False)
        self._udp.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
        self._udp.bind(("", OPEN_PORT))
        self._background(self._accept, tcp)
        self._background(self._count, self._udp)

    @contextlib.contextmanager
    def sniffing(self):
        """The sniffer, which `seen` reads, costs time for each packet."""
        with self.at_target():
            self._sniffer.bind(("target0", ETH_P_ALL))
        yield self
        with self.at_target():
            self._sniffer.bind(("target0", ETH_P_UNUSED))

    def at_target(self):
        return self._target.entered()

    def add_host(self):
        """A number for a new guest's addresses."""
        self._hosts += 1
        return self._hosts

    def add_tap(self, number, has_queues=False):
        tap, options = f"tap{number}", "vnet_hdr" + " multi_queue" * has_queues
        ip(f"tuntap add {tap} mode tap {options}\nlink set {tap} master {BRIDGE} up\n")
        return tap

    def seen(self):
        """Every packet that has reached the target since `forget`, before its firewall."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self._seen.extend(filter(None, [read_frame(self._sniffer.recv(128))]))
        _, missed = struct.unpack("II", self._sniffer.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert not missed, "the target's sniffer overflowed"
        return self._seen

    def probed(self):
        """The hosts and ports that TCP and UDP packets were sent to, but for the open port."""
        packets = (p for p in self.seen() if p.proto in (socket.IPPROTO_TCP, socket.IPPROTO_UDP))
        in_target = (p for p in packets if p.dst.startswith(("198.51.100.", "2001:db8:1::")))
        return {(p.dst, p.dst_port) for p in in_target if p.dst_port != OPEN_PORT}

    def await_traffic(self):
        before = self.bytes_received
        wait_for(lambda: self.bytes_received > before + 20_000, "traffic at the target")

    def forget(self):
        self.seen().clear()
        self.bytes_received = 0

    def connect(self, guest, port, timeout=10):
        """Connects from the target, once the guest listens."""

        def attempt():
            with self.at_target(), contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection((guest.address, port), timeout)

        return wait_for(attempt, f"the guest to listen on port {port}")

    def fetch_page(self, guest, port, timeout=10):
        with self.connect(guest, port, timeout) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return connection.makefile().read().split("\n\n", 1)[-1]

    def _background(self, work, *arguments):
        threading.Thread(target=work, args=arguments, daemon=True).start()

    def _accept(self, listener):
        while True:
            self._background(self._count, listener.accept()[0])

    def _count(self, source):
        with source, contextlib.suppress(ConnectionError):
            while (data := source.recv(1 << 16)) or source is self._udp:
                self.bytes_received += len(data)


def links():
    return {name for _, name in socket.if_nameindex()}
