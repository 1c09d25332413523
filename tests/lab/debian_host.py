"""Debian with libvirt, AppArmor, Open vSwitch and OVN: a guest as the host."""

import shlex
import shutil
import socket
import time

from . import debian, kernels
from .guest import Guest, Shape
from .network import HOST, OPEN_PORT
from .paths import REPO
from .waiting import wait_for

INSTALL = "dpkg --force-unsafe-io -i /xfilter.deb"
# nmap takes a minute to start under two layers of emulation.
SCAN = f"flood tcp {HOST} 1 1000 1000 200"


class Host(Guest):
    """A guest that acts as a host: it runs systemd, and a guest of its own on `tap0`."""

    def __init__(self, network, kernel):
        # Booting under two layers of emulation takes minutes, so it boots here and is moved in.
        self.inner = Guest(network, Shape(kernel, 256, shared_memory=False, cpu="qemu64,-svm"))
        folder = self.inner.await_shell().folder
        (folder / "files").mkdir()
        (deb,) = (REPO / "target/deb").glob("xfilter_*.deb")
        shutil.copy(deb, folder / "files/xfilter.deb")
        shutil.copy(kernels.cached(kernel).image, folder / "files/kernel")
        self.inner.monitor("migrate", uri=f"exec:cat >{folder}/files/saved")
        wait_for(lambda: self.inner.monitor("query-migrate")["status"] == "completed", "the save")
        self.inner.stop()
        self.inner.tap, self.inner.qmp = "tap0", "/run/qemu/qmp"

        listener = socket.create_server(str(folder / "shell"), family=socket.AF_UNIX)
        more = (*debian.HOST.drives(kernel, folder / "files"), "-serial", f"unix:{folder}/shell")
        super().__init__(network, Shape(kernel, 2048, cpus=2, command_line=debian.BOOT, more=more))
        with listener:
            self.inner.connect_shell(listener.accept()[0])

    def install_and_start(self):
        self.run("modprobe -a tun bridge && ip link set eth0 up && stty -F /dev/ttyS2 raw -echo")
        self.run("ip tuntap add tap0 mode tap vnet_hdr user 64055 && ip link set tap0 up")
        self.run("chmod 666 /dev/net/tun /dev/ttyS2 && install -d -o 64055 /run/qemu")
        self.start_inner()
        self.run(INSTALL, timeout=300)
        return self

    def start_inner(self):
        """Its QEMU runs as another user, as it does under libvirt."""
        command = [*self.inner.machine("/kernel", "tap0"), "-incoming", "exec:cat /saved"]
        command += ["-serial", "null", "-serial", "/dev/ttyS2"]
        command += ["-qmp", f"unix:{self.inner.qmp},server=on,wait=off"]
        self.inner_qemu = self.spawn(shlex.join(command), 64055)

    def assert_rate_is_limited(self):
        """To 8 kbit/s. Held packets too: the limit is on the way that the agent sends them."""
        self.network.forget()
        self.inner.run(f"stream udp {HOST} {OPEN_PORT} 1000 1 0", 501)
        started = time.monotonic()
        self.inner.run(f"stream udp {HOST} {OPEN_PORT} 1000 600 0", 501)
        most = 20_000 + 1500 * (time.monotonic() - started)
        assert 0 < self.network.bytes_received < most < 500_000
