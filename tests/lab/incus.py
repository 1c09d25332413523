"""Debian's Incus, in the host with real KVM, and its virtual machine."""

import shlex
import socket
import sys

from . import debian, initramfs, kernels
from .console import Console
from .kvm import KvmHost
from .paths import CACHE

ROOT = CACHE / "incus"
PACKAGES = ["incus", "incus-client", "ovmf", "qemu-system-modules-spice", "qemu-utils"]


def fetch():
    """With whatever this machine lacks for it, which on Debian 12 includes a newer QEMU."""
    if ROOT.exists():
        return
    print("Downloading Debian's Incus for the lab", file=sys.stderr)
    with kernels.staging(ROOT) as folder:
        backports = f"{debian.suite()}-backports"
        archive = kernels.Archive(debian.suite(), folder, backports)
        archive.unpack(PACKAGES, "-oDir::State::Status=/var/lib/dpkg/status", "-t", backports)


class IncusHost(KvmHost):
    MODULES = (*KvmHost.MODULES, "vhost_vsock", "sch_prio", "act_police", "cls_u32")

    def __init__(self, network):
        super().__init__(network)
        self.run(f"tar -C {ROOT} --exclude doc -c . | tar -C / -x --keep-directory-symlink")
        self.run("mkdir -p /dev/pts /dev/shm; mount -t devpts pts /dev/pts")
        self.run("groupadd incus-admin; groupadd incus; useradd -g incus incus; mkdir /run/incus")
        self.add_bridge()
        self.daemon = self.spawn("env PATH=/usr/sbin:/usr/bin /usr/libexec/incus/incusd --verbose")
        self.incus("admin waitready")
        self.incus("storage create default dir")
        self.incus("profile device add default root disk path=/ pool=default size=16MiB")

    def incus(self, command):
        try:
            return self.run(f"incus {command} </dev/null", timeout=600)
        except AssertionError as error:
            error.add_note(self.run(f"tail -n 6 {self.daemon.log} /var/log/incus/*/*.log; true"))
            raise


class Instance(Console):
    """It boots the lab's kernel, and not an image."""

    def __init__(self, host, name, kernel):
        super().__init__(host.network)
        self.host, self.name, self.kernel = host, name, kernels.cached(kernel)
        self.release = self.kernel.release
        (self.folder / "console").symlink_to(host.folder / "inner-console")
        shell = socket.socket(socket.AF_UNIX)
        shell.connect(str(host.folder / "inner-shell"))
        self.connect_shell(shell)
        host.incus(
            f"create --empty --vm {name} -c limits.memory=256MiB -c security.secureboot=false"
        )
        host.incus(
            f"config device add {name} eth0 nic nictype=bridged parent=br0 hwaddr={self.mac}"
        )
        self.set_options("")

    def set_options(self, more):
        options = ["-kernel", self.kernel.image, "-initrd", initramfs.build(self.kernel)]
        options += ["-append", f"{self.kernel_arguments} shell=ttyS2 console=ttyS1"]
        for index, port in enumerate(["ttyS3", "ttyS2"], 1):
            options += ["-chardev", f"serial,id={port},path=/dev/{port}"]
            options += ["-device", f"isa-serial,chardev={port},index={index}"]
        options = f"{shlex.join(map(str, options))} {more}"
        self.host.incus(f"config set {self.name} raw.qemu={shlex.quote(options)}")

    def start(self):
        self.host.incus(f"start {self.name}")
        return self

    def stop(self):
        self.host.incus(f"stop --force {self.name}")
