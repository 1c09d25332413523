"""This machine's Debian release, with systemd, libvirt and Open vSwitch: a guest as the host."""

import platform
import shlex
import shutil
import socket
import sys
import zlib

from . import kernels
from .guest import Guest, Shape
from .kernels import output
from .paths import CACHE, REPO
from .waiting import wait_for

PACKAGES = "systemd,systemd-sysv,dbus,kmod,iproute2,procps,libelf1,libsqlite3-0,tzdata"
PACKAGES += ",openvswitch-switch,qemu-system-x86,libvirt-daemon-system,libvirt-clients"


def suite():
    return platform.freedesktop_os_release()["VERSION_CODENAME"]


def image(kernel):
    contents = zlib.crc32(PACKAGES.encode())
    return CACHE / "debian" / f"{suite()}-{kernels.cached(kernel).release}-{contents:08x}.ext4"


def fetch(kernel):
    destination = image(kernel)
    if destination.exists():
        return
    print(
        f"Building an image of Debian {suite()} for the guest that acts as a host", file=sys.stderr
    )
    with kernels.staging(destination) as folder:
        tree = folder / "tree"
        options = ["--variant=essential", f"--include={PACKAGES}", "--dpkgopt=force-unsafe-io"]
        output("mmdebstrap", *options, suite(), tree, kernels.mirror())
        shutil.copytree(kernels.cached(kernel).root / "lib/modules", tree / "usr/lib/modules", True)
        # Services that no test needs would only slow the boot. libvirtd starts on demand.
        wanted = tree / "etc/systemd/system/multi-user.target.wants"
        for unit in set(wanted.iterdir()) - {wanted / "openvswitch-switch.service"}:
            unit.unlink()
        output("mke2fs", "-q", "-t", "ext4", "-d", tree, folder / "root", "2G")


CONSOLE_UNIT = """
[Unit]
After=basic.target
[Service]
ExecStart=/bin/sh -c 'exec </dev/ttyS1 >/dev/ttyS1 2>&1; stty raw -echo; exec console'
"""


class Host(Guest):
    """A guest that acts as a host: it runs systemd, and a guest of its own on `tap0`."""

    def __init__(self, network, kernel):
        # Booting under two layers of emulation takes minutes, so it boots here and is moved in.
        self.inner = Guest(network, Shape(kernel, 256, shared_memory=False, cpu="qemu64,-svm"))
        folder = self.inner.await_shell().folder
        units = folder / "files/etc/systemd/system"
        (units / "multi-user.target.wants").mkdir(parents=True)
        (units / "console.service").write_text(CONSOLE_UNIT)
        (units / "multi-user.target.wants/console.service").symlink_to("../console.service")
        (deb,) = (REPO / "target/deb").glob("xfilter_*.deb")
        shutil.copy(deb, folder / "files/xfilter.deb")
        shutil.copy(kernels.cached(kernel).image, folder / "files/kernel")
        self.inner.monitor("migrate", uri=f"exec:cat >{folder}/files/saved")
        wait_for(lambda: self.inner.monitor("query-migrate")["status"] == "completed", "the save")
        self.inner.stop()
        self.inner.tap, self.inner.qmp = "tap0", "/run/qemu/qmp"
        files = ["--mode=a+rX", "xfilter.deb", "kernel", "saved", "etc/systemd"]
        output("tar", "-C", folder / "files", "-cf", folder / "files.tar", *files)

        listener = socket.create_server(str(folder / "shell"), family=socket.AF_UNIX)
        more = ["-drive", f"file={image(kernel)},format=raw,if=virtio,snapshot=on"]
        more += ["-drive", f"file={folder}/files.tar,format=raw,if=virtio,readonly=on"]
        more += ["-serial", f"unix:{folder}/shell"]
        # Without udev no terminal is ever reported ready.
        boot = "disk=/dev/vda rw systemd.mask=serial-getty@ttyS0.service mitigations=off"
        super().__init__(network, Shape(kernel, 2048, cpus=2, command_line=boot, more=tuple(more)))
        with listener:
            self.inner.connect_shell(listener.accept()[0])

    def start_inner(self):
        """Its QEMU runs as another user, as it does under libvirt."""
        self.run("modprobe -a tun bridge && ip link set eth0 up && stty -F /dev/ttyS2 raw -echo")
        self.run("ip tuntap add tap0 mode tap vnet_hdr user 64055 && ip link set tap0 up")
        self.run("chmod 666 /dev/net/tun /dev/ttyS2 && install -d -o 64055 /run/qemu")
        command = [*self.inner.machine("/kernel", "tap0"), "-incoming", "exec:cat /saved"]
        command += ["-serial", "null", "-serial", "/dev/ttyS2"]
        command += ["-qmp", f"unix:{self.inner.qmp},server=on,wait=off"]
        return self.spawn(shlex.join(command), 64055)
