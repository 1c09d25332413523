"""Ports that a native program writes frames to as a hypervisor does, as fast as the host allows."""

import fcntl
import functools
import json
import os
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

from lab.agent import Agent
from lab.kernels import output
from lab.network import BRIDGE, ip
from lab.paths import REPO, SCRATCH
from lab.waiting import wait_for

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000
TCP, UDP = socket.IPPROTO_TCP, socket.IPPROTO_UDP
SYN, ACK = 0x02, 0x10
NO_FLOOD = "flood.packets-per-second.suspect = 100000000"
SENDER_CPU = min(os.sched_getaffinity(0))
OBSERVER_CPU = max(os.sched_getaffinity(0))


@functools.cache
def program(name, *libraries):
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{REPO}/inspector/include"]
    output("cc", *flags, "-o", SCRATCH / name, REPO / f"tests/bench/programs/{name}.c", *libraries)
    return SCRATCH / name


def packet(proto, dst, ports, size=64, flags=ACK, number=0):
    """An IPv4 packet for a frame of that size. The target discards it without a reply."""
    if proto == TCP:
        timestamp = struct.pack("!BBBBII", 1, 1, 8, 10, number, 0)
        transport = struct.pack("!HHIIBBHI", *ports, 1, number << 12, 8 << 4, flags, 1000, 0)
        transport += timestamp
    else:
        transport = struct.pack("!HHHH", *ports, size - 34, number + 1)
    transport = transport.ljust(size - 34, b"\0")
    addresses = socket.inet_aton("192.0.2.250") + socket.inet_aton(dst)
    header = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(transport), number, 0x4000, 64, proto, 0)
    checksum = -sum(struct.unpack("!10H", header + addresses)) % 0xFFFF
    return header[:10] + checksum.to_bytes(2) + addresses + transport


def open_tap(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI))
    return descriptor


class Wire:
    """A tap on the lab's bridge. A stopped QEMU holds it too, so that it can be protected."""

    def __init__(self, network):
        self.network, self.tap = network, f"wire{network.add_host()}"
        self.descriptor = open_tap(self.tap)
        ip(f"link set {self.tap} master {BRIDGE} up\n")
        self.agent = self._qemu = None

    def protect(self, policy=""):
        self.qmp = Path(tempfile.mkdtemp(prefix="wire-")) / "qmp"
        command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-m", "16", "-S"]
        command += ["-qmp", f"unix:{self.qmp},server=on,wait=off"]
        self._qemu = subprocess.Popen(command, pass_fds=[self.descriptor])
        wait_for(self.qmp.exists, "QEMU's monitor")
        self.agent = Agent()
        self.agent.config.write_text(f'[policy]\nintrospection = "off"\n{NO_FLOOD}\n{policy}')
        self.agent.start().protect(self)
        return self

    def cpu_seconds(self):
        """What is spent on its packets outside the sender's own system calls."""
        return self.agent.cpu_seconds() if self.agent else 0

    def close(self):
        if self.agent:
            self.agent.close()
            self._qemu.kill()
            self._qemu.wait()
        os.close(self.descriptor)


def arrived():
    """How many packets the target has had."""
    return int(Path("/sys/class/net/uplink0/statistics/tx_packets").read_text())


def target_mac(network):
    with network.at_target():
        mac = json.loads(output("ip", "-j", "link", "show", "target0"))[0]["address"]
    # The bridge would copy frames to every port until the target has spoken.
    output("bridge", "fdb", "replace", mac, "dev", "uplink0", "master", "static")
    return bytes.fromhex(mac.replace(":", ""))


def blast(wires, packets, burst, rounds, per_second=0):
    """The wires get bursts in random turns. Returns every burst's ns a packet, by wire."""
    frames = SCRATCH / "frames"
    ethernet = target_mac(wires[0].network) + b"\x02\x00\x00\x00\x00\xfa\x08\x00"
    frames.write_bytes(b"".join(ethernet + packet for packet in packets))
    descriptors = [wire.descriptor for wire in wires]
    numbers = [len(ethernet + packets[0]), per_second, burst, rounds, *descriptors]
    command = ["taskset", "-c", SENDER_CPU, program("blast"), frames, *numbers]
    cpu = [wire.cpu_seconds() for wire in wires]
    times = json.loads(subprocess.check_output(map(str, command), pass_fds=descriptors))
    aside = [
        1e9 * (it.cpu_seconds() - was) / burst / rounds for it, was in zip(wires, cpu, strict=True)
    ]
    return [[time + more for time in its] for its, more in zip(times, aside, strict=True)]
