"""A port with the host's own speed behind it: QEMU joins its tap to one in a namespace."""

import socket
import subprocess
import tempfile
from pathlib import Path

from .network import EMPTY_NETWORK, HOST, OPEN_PORT, Namespace, ip
from .scans import nmap
from .services import running
from .waiting import wait_for


class Native:
    """It can be protected like a guest. It boots no kernel, so it has no senders."""

    def __init__(self, network, uuid=None):
        number = network.add_host()
        self.address, self.tap = f"192.0.2.{number}", network.add_tap(number)
        self.qmp = Path(tempfile.mkdtemp(prefix="native-")) / "qmp"
        self.network, self.uuid = network, uuid
        self.inner = inner = f"inner{number}"
        command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-m", "16"]
        command += ["-uuid", uuid] if uuid else []
        for tap in self.tap, inner:
            command += ["-netdev", f"tap,id={tap},ifname={tap},script=no,downscript=no"]
            command += ["-netdev", f"hubport,id=to-{tap},hubid=0,netdev={tap}"]
        command += ["-qmp", f"unix:{self.qmp},server=on,wait=off"]
        self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        wait_for(Path(f"/sys/class/net/{inner}").exists, "QEMU's taps")
        namespace = Namespace()
        self.inside = namespace.entered
        ip(f"link set {inner} netns {namespace.path}\n")
        with self.inside():
            ip(
                f"link set {inner} up txqueuelen 10000\n"
                f"address add {self.address}/24 dev {inner}\n"
                f"address add 2001:db8::{number}/64 dev {inner} nodad\n"
                f"route add 198.51.100.0/24 via 192.0.2.1\n"
                f"route add {EMPTY_NETWORK}.0/24 via 192.0.2.1\n"
                f"route add 2001:db8:1::/64 via 2001:db8::1\n"
            )

    def run(self, command, timeout=120):
        with self.inside():
            return subprocess.check_output(command.split(), text=True, timeout=timeout)

    def scan(self, agent, host):
        """Scans until that leads to a rule, which is returned."""
        with running(self.inside, nmap("-sT", host), stdout=subprocess.DEVNULL):
            return agent.await_rule(lambda rule: rule["ip"] == host)

    def reaches(self, port, source_port=0):
        """Whether a datagram to that port of the target arrives."""
        self.network.forget()
        with self.inside(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.bind(("", source_port))
            sender.sendto(b"?", (HOST, port))
            # No rule of the tests covers this one, and it cannot overtake the first.
            sender.sendto(b"!", ("192.0.2.1", OPEN_PORT))
            wait_for(lambda: self.network.bytes_received, "the second datagram", every=0.005)
        return (HOST, port) in self.network.probed()

    def stop(self):
        self._qemu.kill()
        self._qemu.wait()
