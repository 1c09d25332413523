"""This machine's Debian release, with systemd, QEMU and Open vSwitch, as a guest that is a host."""

import platform
import re
import shlex
import shutil
import socket
import subprocess
import sys

from . import initramfs, kernels
from .agent import Agent
from .console import Console
from .guest import Guest, Shape
from .kernels import output
from .paths import CACHE, REPO

PACKAGES = "systemd,systemd-sysv,dbus,kmod,iproute2,procps,libelf1,libsqlite3-0"
PACKAGES += ",openvswitch-switch,qemu-system-x86"


def suite():
    return platform.freedesktop_os_release()["VERSION_CODENAME"]


def image(kernel):
    return CACHE / "debian" / f"{suite()}-{kernels.cached(kernel).release}.ext4"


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
        self.inner = Console(network)
        self.inner.tap, self.inner.qmp = "tap0", "/run/qemu/qmp"
        folder, image_of = self.inner.folder, kernels.cached(kernel)
        units = folder / "files/etc/systemd/system"
        (units / "multi-user.target.wants").mkdir(parents=True)
        (units / "console.service").write_text(CONSOLE_UNIT)
        (units / "multi-user.target.wants/console.service").symlink_to("../console.service")
        (deb,) = (REPO / "target/deb").glob("xfilter_*.deb")
        files = {"xfilter.deb": deb, "kernel": image_of.image, "initrd": initramfs.build(image_of)}
        for name, source in files.items():
            shutil.copy(source, folder / "files" / name)
        output("tar", "-cf", folder / "files.tar", "-C", folder / "files", *files, "etc/systemd")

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
        arguments = f"{self.inner.kernel_arguments} console=null mitigations=off nosmp"
        self.spawn(
            "qemu-system-x86_64 -nodefaults -display none -accel tcg -cpu qemu64 -m 256"
            f" -kernel /kernel -initrd /initrd -append '{arguments}'"
            " -serial null -serial /dev/ttyS2 -qmp unix:/run/qemu/qmp,server=on,wait=off"
            " -netdev tap,id=net,ifname=tap0,script=no,downscript=no"
            f" -device virtio-net-pci,netdev=net,romfile=,mac={self.inner.mac}",
            64055,
        )
        return self.inner


class Service(Agent):
    """The agent that the package has started on a `Host`."""

    def __init__(self, host):
        self.host = host

    def attempt(self, *arguments):
        command = shlex.join(["xfilter", *map(str, arguments)])
        text = self.host.run(f"{command} 2>/tmp/stderr; echo @$?; cat /tmp/stderr", timeout=300)
        stdout, status, stderr = re.fullmatch(r"(.*?)@(\d+)$\n?(.*)", text, re.S | re.M).groups()
        return subprocess.CompletedProcess(command, int(status), stdout, stderr)
