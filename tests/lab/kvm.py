"""Real KVM under QEMU: an emulated AMD host that has this machine's files, and a guest in it."""

import shlex
import socket

from . import initramfs, kernels
from .console import Console
from .guest import Guest, Shape
from .paths import HELPER, XFILTER

# The generic kernel, as the cloud kernels have no 9p.
HOST_KERNEL = "dom0"
HOST_MODULES = "9pnet_virtio 9p overlay kvm_amd vhost_net tun bridge veth sch_ingress cls_bpf"
SHARE = "local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap"
MONITOR_PORT = 7998


class KvmHost(Guest):
    """Any of this machine's programs runs in it, by its usual path. What it writes stays in it.

    It caches what it reads, so a file must not change here once it has been looked at there.
    """

    MODULES = tuple(HOST_MODULES.split())

    def __init__(self, network, cpus=1, possible_cpus=0):
        shape = Shape(
            HOST_KERNEL,
            memory_mib=2048,
            cpus=cpus,
            possible_cpus=possible_cpus,
            cpu="qemu64,+svm,+npt",
            command_line="share=machine mitigations=off",
            modules=self.MODULES,
            more=("-virtfs", SHARE),
        )
        super().__init__(network, shape)
        self.await_shell()
        # This machine may have an xFilter of its own installed.
        self.run(f"rm -rf /etc/xfilter; ln -s {XFILTER} {HELPER} /run/lab")

    def start(self, *flags):
        """Two more serial ports lead to its guest's shell and console."""
        shell = f"unix:{self.folder}/inner-shell,server=on,wait=off"
        super().start("-serial", shell, "-serial", f"file:{self.folder}/inner-console", *flags)

    def add_bridge(self):
        """br0 then has the lab's network."""
        steps = [
            f"link add br0 address {self.mac} type bridge mcast_snooping 0",
            "address flush dev eth0",
            "link set eth0 master br0",
            f"address add {self.address}/24 dev br0",
            "link set br0 up",
        ]
        self.run(f"printf '%s\\n' {shlex.join(steps)} | ip -batch -")


class KvmGuest(Guest):
    """The one guest of a `KvmHost`, whose bridge then has the lab's network."""

    TAP_OPTIONS = f"{Guest.TAP_OPTIONS},vhost=on"
    accelerator = "kvm"

    def __init__(self, host, kernel):
        Console.__init__(self, host.network)
        self.host, self.shape = host, Shape(kernel, memory_mib=256)
        self.tap, self.qmp = "tap0", "/run/qmp"
        (self.folder / "console").symlink_to(host.folder / "inner-console")
        host.add_bridge()
        host.run(
            f"ip tuntap add {self.tap} mode tap vnet_hdr; ip link set {self.tap} master br0 up"
        )
        self.start()

    def start(self):
        kernel = kernels.cached(self.shape.kernel)
        self.release = kernel.release
        shell = socket.socket(socket.AF_UNIX)
        shell.connect(str(self.host.folder / "inner-shell"))
        self.connect_shell(shell)
        command = [*self.machine(kernel.image, self.tap), "-initrd", initramfs.build(kernel)]
        command += ["-serial", "/dev/ttyS3", "-serial", "/dev/ttyS2"]
        for path in self.qmp, "/run/own-qmp":
            command += ["-qmp", f"unix:{path},server=on,wait=off"]
        self.qemu = self.host.spawn(shlex.join(map(str, command)))

    def await_shell(self, timeout=600):
        try:
            return super().await_shell(timeout)
        except RuntimeError as error:
            error.add_note(self.qemu.output())
            raise

    def stop(self):
        self.qemu.stop("KILL")
        self.close_shell()

    def connect_monitor(self):
        self.host.spawn(f"busybox nc -l -p {MONITOR_PORT} -e /run/lab/nc -NU /run/own-qmp")
        return self.network.connect(self.host, MONITOR_PORT, timeout=120)
