"""A Debian kernel under QEMU, with a shell on a serial port."""

import contextlib
import copy
import json
import re
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import initramfs, kernels
from .console import Console
from .waiting import wait_for

HAS_KVM = Path("/dev/kvm").exists() and re.search(
    r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()
)


@dataclass(frozen=True)
class Shape:
    """What kind of machine a guest is."""

    kernel: str
    memory_mib: int = 512
    shared_memory: bool = True
    cpus: int = 1
    possible_cpus: int = 0
    cpu: str = "qemu64"
    command_line: str = ""
    nic_model: str = "virtio-net-pci"
    nic: str = ""
    queues: int = 1
    modules: tuple = ()
    more: tuple = ()

    def memory_arguments(self):
        if not self.shared_memory:
            return ["-m", f"{self.memory_mib}M,slots=2,maxmem=32G"]
        backend = f"memory-backend-memfd,id=ram,size={self.memory_mib}M,share=on"
        size = f"{self.memory_mib}M,slots=2,maxmem=32G"
        return ["-m", size, "-object", backend, "-machine", "memory-backend=ram"]


class Guest(Console):
    TAP_OPTIONS = "script=no,downscript=no"

    def __init__(self, network, shape):
        super().__init__(network)
        self.shape, self.tap = shape, network.add_tap(self.number, shape.queues > 1)
        self.qmp = self.folder / "qmp"
        self.start()

    @property
    def kernel_arguments(self):
        shape = self.shape
        possible_cpus = shape.possible_cpus or shape.cpus
        return f"{super().kernel_arguments} possible_cpus={possible_cpus} {shape.command_line}"

    @property
    def accelerator(self):
        # Under emulation only: a host's CPU may lack what the shape asks for.
        return "kvm" if HAS_KVM and self.shape.cpu == "qemu64" else "tcg"

    def machine(self, kernel_image, tap):
        """QEMU's arguments, but for its initramfs, serial ports and monitors."""
        shape = self.shape
        command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-machine", "q35"]
        command += ["-accel", self.accelerator, "-cpu", shape.cpu]
        # Where there can be only one CPU, QEMU 7.2 emulates no memory barriers. It then now and
        # again misses a busy guest's call to its NIC, and the guest never sends again.
        command += ["-smp", f"{shape.cpus},maxcpus={max(2, shape.cpus, shape.possible_cpus)}"]
        command += ["-kernel", kernel_image, "-append", self.kernel_arguments]
        queues, several = (f"queues={shape.queues}", "mq=on") if shape.queues > 1 else ("", "")
        back_end = [f"tap,id=net,ifname={tap}", self.TAP_OPTIONS, queues]
        device = [f"{shape.nic_model},netdev=net,romfile=,mac={self.mac}", several, shape.nic]
        command += ["-netdev", ",".join(filter(None, back_end))]
        command += ["-device", ",".join(filter(None, device))]
        return command + shape.memory_arguments()

    def start(self, *flags):
        """Starts QEMU. `await_shell` waits for the boot."""
        folder, kernel = self.folder, kernels.cached(self.shape.kernel)
        self.release = kernel.release
        our_end, its_end = socket.socketpair()
        self.connect_shell(our_end)
        command = self.machine(kernel.image, self.tap)
        command += ["-initrd", initramfs.build(kernel, *self.shape.modules)]
        command += ["-chardev", f"socket,id=shell,fd={its_end.fileno()}"]
        command += ["-serial", f"file:{folder}/console", "-serial", "chardev:shell"]
        command += ["-qmp", f"unix:{self.qmp},server=on,wait=off"]
        command += ["-qmp", f"unix:{folder}/own-qmp,server=on,wait=off", *self.shape.more, *flags]
        (folder / "own-qmp").unlink(missing_ok=True)
        with its_end:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[its_end.fileno()]
            )
        wait_for((folder / "own-qmp").exists, "QEMU's monitor")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.close_shell()

    def destination(self):
        """Another QEMU, on a tap of its own, that waits for this guest."""
        other = copy.copy(self)
        other.folder = Path(tempfile.mkdtemp(prefix="guest-"))
        other.tap, other.qmp = self.network.add_tap(self.network.add_host()), other.folder / "qmp"
        other.start("-incoming", "defer")
        return other

    def begin_migration(self, destination, postcopy=False, **parameters):
        for end in (self, destination):
            wanted = [{"capability": "postcopy-ram", "state": postcopy}]
            end.monitor("migrate-set-capabilities", capabilities=wanted)
        self.pace_migration(**parameters)
        destination.monitor("migrate-incoming", uri=f"unix:{destination.folder}/migration")
        self.monitor("migrate", uri=f"unix:{destination.folder}/migration")

    def pace_migration(self, **parameters):
        self.monitor(
            "migrate-set-parameters", **{k.replace("_", "-"): v for k, v in parameters.items()}
        )

    def await_migration(self, status="completed"):
        def is_there():
            progress = self.monitor("query-migrate")
            assert progress.get("status") != "failed", progress
            return progress.get("status") == status

        wait_for(is_there, f"the migration to be {status}", 120)

    def swap_with(self, destination):
        """Once the guest runs there, this object is its new QEMU, and `destination` the old one."""
        destination._jobs = self._jobs
        self.__dict__, destination.__dict__ = destination.__dict__, self.__dict__

    def install(self, name, path):
        """Copies one of the host's programs, with its libraries, to /opt."""
        self.pipe("cd /; cpio -id 2>/dev/null; cat >/dev/null", initramfs.program(name, path))

    def provide(self, *names):
        """Installs those of the host's programs that it lacks."""
        for name in names:
            if not self.run(f"ls /opt/{name} 2>/dev/null", check=False):
                self.install(name, name)

    def load_modules(self, *names):
        archive = initramfs.modules(kernels.cached(self.shape.kernel), names)
        self.pipe("cd /; rm -r modules; cpio -id; cat >/dev/null", archive)
        loaded = self.run("for m in /modules/*; do insmod $m; done", check=False).splitlines()
        # Some are in already, and some accelerate on CPUs that the guest does not have.
        assert all("File exists" in x or "No such device" in x for x in loaded), loaded

    def kexec(self, kernel):
        self.pipe("cat >/tmp/kernel", kernel.image.read_bytes())
        self.pipe("cat >/tmp/initrd", initramfs.build(kernel).read_bytes())
        self.send(f"kexec /tmp/kernel /tmp/initrd '{self.kernel_arguments}'")

    def resident_bytes(self):
        """How much of the shared RAM the host has had to provide."""
        total = 0
        for file in Path(f"/proc/{self.process.pid}/fd").iterdir():
            # A monitor's connection may be closing.
            with contextlib.suppress(FileNotFoundError):
                total += 512 * file.stat().st_blocks if "memfd:" in str(file.readlink()) else 0
        return total

    def connect_monitor(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.folder / "own-qmp"))
        return connection

    def monitor(self, command, **arguments):
        """Runs a QMP command, on a socket that the agent does not use."""
        with self.connect_monitor() as connection:
            replies = (json.loads(line) for line in connection.makefile())
            for request in [
                {"execute": "qmp_capabilities"},
                {"execute": command, "arguments": arguments},
            ]:
                connection.sendall(json.dumps(request).encode())
                reply = next(reply for reply in replies if "return" in reply or "error" in reply)
            assert "return" in reply, reply
            return reply["return"]
