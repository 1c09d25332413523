"""A Debian kernel under QEMU, with a shell on a serial port."""

import json
import re
import shlex
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import initramfs, kernels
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
    cpu: str = "qemu64"
    command_line: str = ""
    more: tuple = ()

    def memory_arguments(self):
        if not self.shared_memory:
            return ["-m", f"{self.memory_mib}M,slots=2,maxmem=32G"]
        backend = f"memory-backend-memfd,id=ram,size={self.memory_mib}M,share=on"
        size = f"{self.memory_mib}M,slots=2,maxmem=32G"
        return ["-m", size, "-object", backend, "-machine", "memory-backend=ram"]


class Guest:
    def __init__(self, network, shape):
        self.network, self.shape = network, shape
        self.tap, self.number = network.add_tap()
        self.address, self.address6 = f"192.0.2.{self.number}", f"2001:db8::{self.number}"
        self.folder = Path(tempfile.mkdtemp(prefix="guest-"))
        self.qmp = self.folder / "qmp"
        self._jobs = 0
        self.start()

    @property
    def kernel_arguments(self):
        return f"console=ttyS0 quiet no_timer_check host={self.number} {self.shape.command_line}"

    def start(self):
        """Starts QEMU. `await_shell` waits for the boot."""
        shape, folder = self.shape, self.folder
        kernel = kernels.cached(shape.kernel)
        self.release = kernel.release
        # Under emulation only: a host's CPU may lack what the shape asks for.
        accelerator = "kvm" if HAS_KVM and shape.cpu == "qemu64" else "tcg"
        self._shell, its_end = socket.socketpair()
        self._output = self._shell.makefile("rb")
        command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-machine", "q35"]
        command += ["-accel", accelerator, "-cpu", shape.cpu, "-smp", str(shape.cpus)]
        command += ["-kernel", kernel.image, "-initrd", initramfs.build(kernel)]
        command += ["-append", self.kernel_arguments, "-serial", f"file:{folder}/console"]
        command += [
            "-chardev",
            f"socket,id=shell,fd={its_end.fileno()}",
            "-serial",
            "chardev:shell",
        ]
        command += ["-qmp", f"unix:{self.qmp},server=on,wait=off"]
        command += ["-qmp", f"unix:{folder}/own-qmp,server=on,wait=off"]
        command += ["-netdev", f"tap,id=net,ifname={self.tap},script=no,downscript=no"]
        command += [
            "-device",
            f"virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:{self.number:02x}",
        ]
        command += [*shape.memory_arguments(), *shape.more]
        (folder / "own-qmp").unlink(missing_ok=True)
        with its_end:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[its_end.fileno()]
            )
        wait_for((folder / "own-qmp").exists, "QEMU's monitor")

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._output.close()
        self._shell.close()

    def _read_until(self, marker, timeout):
        self._shell.settimeout(timeout)
        lines = []
        try:
            while not (line := self._output.readline()).startswith(marker):
                if not line:
                    raise EOFError
                lines.append(line)
        except (OSError, EOFError) as error:
            console = (self.folder / "console").read_text(errors="replace")[-3000:]
            raise RuntimeError(f"the guest fell silent after {lines[-20:]}\n{console}") from error
        return b"".join(lines).decode(errors="replace").strip(), line

    def await_shell(self):
        self._read_until(b"@ready", timeout=180)
        return self

    def send(self, command):
        self._shell.sendall(command.encode() + b"\n")

    def run(self, command, uid=0, check=True, timeout=120):
        """Runs a shell command to its end, and returns its output."""
        self.send(f"as {uid} sh -c {shlex.quote(command)}" if uid else command)
        output, last = self._read_until(b"@done", timeout)
        assert not check or last.split()[1] == b"0", f"{command} failed: {output}"
        return output

    def spawn(self, command, uid=0):
        """Starts a program. The job's pid is the program's own."""
        self._jobs += 1
        log = f"/tmp/job{self._jobs}"
        return Job(self, int(self.run(f"as {uid} {command} >{log} 2>&1 & echo $!")), log)

    def pipe(self, command, data=b""):
        """Runs a command on `data` and returns its output, both over the network."""
        self.spawn(f"busybox nc -l -p 7999 -e sh -c {shlex.quote(command)}")
        with self.network.connect(self, 7999, timeout=120) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    def install(self, name, path):
        """Copies one of the host's programs, with its libraries, to /opt."""
        self.pipe("cd /; cpio -id 2>/dev/null; cat >/dev/null", initramfs.program(name, path))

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
        files = Path(f"/proc/{self.process.pid}/fd").iterdir()
        return sum(
            512 * file.stat().st_blocks for file in files if "memfd:" in str(file.readlink())
        )

    def youngest(self, name):
        return max(map(int, self.run(f"pidof {name}").split()))

    def end_jobs(self):
        self.run("kill -KILL -1", check=False)
        # Kernel threads have no executable, which leaves pid 1 and the shell that asks.
        count = "n=0; for exe in /proc/[0-9]*/exe; do [ -e $exe ] && n=$((n + 1)); done; echo $n"
        wait_for(lambda: self.run(count) == "2", "the guest's processes to end")

    def monitor(self, command, **arguments):
        """Runs a QMP command, on a socket that the agent does not use."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.folder / "own-qmp"))
            replies = (json.loads(line) for line in connection.makefile())
            for request in [
                {"execute": "qmp_capabilities"},
                {"execute": command, "arguments": arguments},
            ]:
                connection.sendall(json.dumps(request).encode())
                reply = next(reply for reply in replies if "return" in reply or "error" in reply)
            assert "return" in reply, reply
            return reply["return"]


@dataclass
class Job:
    guest: Guest
    pid: int
    log: str

    def output(self):
        return self.guest.run(f"cat {self.log}")

    def await_output(self, text):
        try:
            wait_for(lambda: text in self.output(), f"{text!r} from guest process {self.pid}")
        except TimeoutError as error:
            error.add_note(self.guest.run(f"cat {self.log} /proc/{self.pid}/stack", check=False))
            raise

    def is_running(self):
        stat = self.guest.run(f"cat /proc/{self.pid}/stat", check=False)
        return bool(re.search(r"\) [^Z] ", stat))

    def wait(self, timeout=60):
        wait_for(lambda: not self.is_running(), f"guest process {self.pid} to end", timeout)
        return self.output()

    def stop(self, signal="TERM"):
        self.guest.run(f"kill -{signal} {self.pid}", check=False)
        return self.wait()
