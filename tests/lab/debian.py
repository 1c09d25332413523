"""This machine's Debian release, with systemd, as a guest."""

import platform
import shutil
import sys
import zlib
from dataclasses import dataclass

from . import kernels
from .kernels import output
from .paths import CACHE

BASE = "systemd,systemd-sysv,dbus,kmod,iproute2,procps,"
CONSOLE_UNIT = """
[Unit]
After=basic.target
[Service]
ExecStart=/bin/sh -c 'exec </dev/ttyS1 >/dev/ttyS1 2>&1; stty raw -echo; exec console'
"""
# Without udev no terminal is ever reported ready.
BOOT = "disk=/dev/vda rw systemd.mask=serial-getty@ttyS0.service mitigations=off"


@dataclass(frozen=True)
class System:
    role: str
    packages: str
    # Others would only slow the boot.
    services: tuple = ()

    def image(self, kernel):
        contents = zlib.crc32((BASE + self.packages).encode())
        return CACHE / "debian" / f"{suite()}-{kernels.cached(kernel).release}-{contents:08x}.ext4"

    def fetch(self, kernel):
        destination = self.image(kernel)
        if destination.exists():
            return
        print(f"Building an image of Debian {suite()} for {self.role}", file=sys.stderr)
        with kernels.staging(destination) as folder:
            tree, modules = folder / "tree", kernels.cached(kernel).root / "lib/modules"
            options = ["--variant=essential", f"--include={BASE}{self.packages}"]
            options += ["--dpkgopt=force-unsafe-io"]
            output("mmdebstrap", *options, suite(), tree, kernels.mirror())
            shutil.copytree(modules, tree / "usr/lib/modules", True)
            for unit in (tree / "etc/systemd/system/multi-user.target.wants").iterdir():
                if unit.name not in self.services:
                    unit.unlink()
            output("mke2fs", "-q", "-t", "ext4", "-d", tree, folder / "root", "2G")

    def drives(self, kernel, files):
        """QEMU's arguments. The folder `files` is laid over the system, with the lab's shell."""
        units = files / "etc/systemd/system"
        (units / "multi-user.target.wants").mkdir(parents=True)
        (units / "console.service").write_text(CONSOLE_UNIT)
        (units / "multi-user.target.wants/console.service").symlink_to("../console.service")
        archive, names = files.with_suffix(".tar"), [path.name for path in files.iterdir()]
        output("tar", "-C", files, "-cf", archive, "--mode=a+rX", *names)
        system = ["-drive", f"file={self.image(kernel)},format=raw,if=virtio,snapshot=on"]
        return [*system, "-drive", f"file={archive},format=raw,if=virtio,readonly=on"]


def suite():
    return platform.freedesktop_os_release()["VERSION_CODENAME"]


HOST = System(
    "the guest that acts as a host",
    "libelf1,libsqlite3-0,tzdata,openvswitch-switch,qemu-system-x86,libvirt-daemon-system,"
    "libvirt-clients,apparmor,ovn-central,ovn-host",
    ("openvswitch-switch.service",),
)
TENANT = System("the tenant", "nginx,php-fpm,postfix,unbound,cron,netbase")
