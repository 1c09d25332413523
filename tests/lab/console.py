"""The shell that a guest serves on its second serial port."""

import re
import shlex
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .waiting import wait_for


class Console:
    CONNECT_SCAN = "-sT"

    def __init__(self, network):
        self.network, self.number = network, network.add_host()
        self.address, self.address6 = f"192.0.2.{self.number}", f"2001:db8::{self.number}"
        self.mac = f"52:54:00:00:00:{self.number:02x}"
        self.folder = Path(tempfile.mkdtemp(prefix="guest-"))
        self._jobs = 0

    @property
    def kernel_arguments(self):
        return f"console=ttyS0 quiet no_timer_check host={self.number}"

    def connect_shell(self, connection):
        self._shell, self._output = connection, connection.makefile("rb")

    def close_shell(self):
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

    def await_shell(self, timeout=180):
        self._read_until(b"@ready", timeout)
        return self

    def send(self, command):
        self._shell.sendall(command.encode() + b"\n")

    def run(self, command, uid=0, check=True, timeout=120):
        """Runs a shell command to its end, and returns its output."""
        self.send(f"as {uid} sh -c {shlex.quote(command)}" if uid else command)
        return self.result(command, check, timeout)

    def result(self, command="the command", check=True, timeout=120):
        """The output of what was sent."""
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

    def write(self, path, text):
        self.run(f"printf '%b\\n' {shlex.quote(text.encode('unicode_escape').decode())} >{path}")

    def youngest(self, name):
        return max(map(int, self.run(f"pidof {name}").split()))

    def end_jobs(self):
        # Their connections are reset, or what they had yet to send would reach a later test.
        orphans = "/proc/sys/net/ipv4/tcp_max_orphans"
        usual = self.run(f"cat {orphans}; echo -1 >{orphans}")
        self.run("kill -KILL -1", check=False)
        # Kernel threads have no executable, which leaves pid 1 and the shell that asks.
        count = "n=0; for exe in /proc/[0-9]*/exe; do [ -e $exe ] && n=$((n + 1)); done; echo $n"
        wait_for(lambda: self.run(count) == "2", "the guest's processes to end")
        self.run(f"echo {usual} >{orphans}")


@dataclass
class Job:
    guest: Console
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
