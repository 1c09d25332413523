"""Real Xen under QEMU: its dom0, whose bridge has the lab's network, and its guests."""

import json
import re
import shlex
import socket
import subprocess

from . import kernels, libvmi, xen_tools
from .agent import Nested
from .console import Console
from .scans import PATIENT
from .waiting import wait_for

CONSOLE_PORTS = 7000
KINDS = {"pv": {}, "pvh": {}, "pvh-pti": {"command_line": "pti=on"}, "hvm": {}}
# Dom0 and its guests share one emulated CPU. At dom0's own weight of 256, a scanning HVM guest on a
# busy machine leaves the agent so little of it that a bystander's SYN is held until it is resent.
HVM_SETTINGS = {"vga": "none", "vnc": 0, "cpu_weight": 32}


class Dom0(Console):
    def __init__(self, network, kernel, patched, cpus=1):
        super().__init__(network)
        self.guest_kernel, dom0_kernel = kernels.cached(kernel), kernels.cached("dom0")
        self.shared = None
        our_end, its_end = socket.socketpair()
        self.connect_shell(our_end)
        arguments = self.kernel_arguments.replace("ttyS0", "hvc0") + " mitigations=off"
        modules = [f"{xen_tools.vmlinux(dom0_kernel)} {arguments}"]
        modules += [str(xen_tools.dom0_initramfs(self.guest_kernel, libvmi.find()))]
        # With any other model of CPU, dom0's processes crash at random.
        command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-machine", "q35"]
        command += ["-accel", "tcg", "-cpu", "qemu64,+svm,+npt", "-smp", str(cpus), "-m", "3072"]
        command += ["-no-reboot", "-kernel", xen_tools.hypervisor(patched)]
        command += ["-append", "console=com1 com1=115200,8n1 dom0_mem=1536M,max:1536M"]
        command += ["-initrd", ",".join(modules)]
        tap = network.add_tap(self.number)
        command += ["-netdev", f"tap,id=net,ifname={tap},script=no,downscript=no"]
        command += ["-device", f"virtio-net-pci,netdev=net,romfile=,mac={self.mac}"]
        command += ["-chardev", f"socket,id=shell,fd={its_end.fileno()}"]
        command += ["-serial", f"file:{self.folder}/console", "-serial", "chardev:shell"]
        with its_end:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[its_end.fileno()]
            )
        self.await_shell().run("dom0")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.close_shell()

    def domain_numbers(self):
        """Also those of domains that have been destroyed and cannot go."""
        return [int(line.split()[1]) for line in self.run("xl list").splitlines()[2:]]

    def memory_limits(self):
        """In pages, as Xen's own console has them."""
        self.run("xl dmesg -c >/dev/null; xl debug-keys q")
        limits = re.findall(r"max_pages=(\d+)", self.run("xl dmesg"))
        assert len(limits) > 1
        return limits

    def destroy_domains(self):
        self.shared = None
        for number in self.domain_numbers():
            self.run(f"xl destroy {number}")


class Domain(Console):
    """A guest of one of the KINDS, with its shell on its Xen console."""

    CONNECT_SCAN = PATIENT

    def __init__(self, dom0, kind, name="web", command_line="", **settings):
        super().__init__(dom0.network)
        self.dom0, self.kind, self.name = dom0, kind, name
        self.release = dom0.guest_kernel.release
        arguments = self.kernel_arguments.replace("ttyS0", "hvc0")
        self.settings = {
            "name": name,
            "type": kind.split("-")[0],
            "memory": 384,
            "kernel": "/guest/vmlinuz" if kind == "hvm" else "/guest/vmlinux",
            "ramdisk": "/guest/initrd",
            "cmdline": f"{arguments} shell=hvc0 {command_line}",
            "vif": [f"mac={self.mac},bridge=xenbr0"],
            **(HVM_SETTINGS if kind == "hvm" else {}),
            **settings,
        }

    def create(self, flags=""):
        """Returns when the domain runs. `await_shell` waits for the boot."""
        lines = (f"{key} = {json.dumps(value)}" for key, value in self.settings.items())
        self.dom0.write(f"/tmp/{self.name}.cfg", "\n".join(lines))
        self.dom0.run(
            f"xl create -q {flags} /tmp/{self.name}.cfg >/tmp/xl 2>&1 || ! cat /tmp/xl", timeout=300
        )
        return self

    @property
    def domid(self):
        return int(self.dom0.run(f"xl domid {self.name}"))

    def connect_console(self):
        domid = self.domid
        read = f"xenstore-read /local/domain/{domid}/console/tty 2>/dev/null"
        tty = wait_for(lambda: self.dom0.run(read, check=False), "the domain's console")
        relay = f"cat {tty} & exec cat >{tty}"
        self.dom0.spawn(f"busybox nc -l -p {CONSOLE_PORTS + domid} -e sh -c {shlex.quote(relay)}")
        self.connect_shell(self.network.connect(self.dom0, CONSOLE_PORTS + domid))
        return self

    def await_shell(self):
        (self.folder / "console").unlink(missing_ok=True)
        (self.folder / "console").symlink_to(self.dom0.folder / "console")
        self.connect_console()
        return super().await_shell(timeout=1200)

    def destroy(self):
        self.dom0.run(f"xl destroy {self.name}")


class Dom0Agent(Nested):
    """The agent in a dom0."""
