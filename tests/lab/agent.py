"""The real agent, driven through its command line."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

from . import api
from .paths import XFILTER
from .waiting import wait_for

LOOKUP = re.compile(r"DEBUG \S+: (\S+) \S+:(\d+) > \[?(\S+?)\]?:(\d+): (\w+)(.*)")


class Agent:
    RULE_PATIENCE, POLL_EVERY = 60, 0.05

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="agent-"))
        self.run_dir, self.state_dir = self.folder / "run", self.folder / "state"
        self.log = self.folder / "log"
        self.config = self.folder / "xfilter.toml"
        self.config.touch()
        paths = {"RUN_DIR": self.run_dir, "STATE_DIR": self.state_dir, "CONFIG": self.config}
        paths["TRACE"] = self.folder / "trace"
        self.environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        self.environment |= {f"XFILTER_{k}": str(path) for k, path in paths.items()}
        self.program, self.process = XFILTER, None

    def start(self, *flags):
        with self.log.open("a") as log:
            command = [self.program, "agent", *flags]
            self.process = subprocess.Popen(command, env=self.environment, stderr=log)

        def answers():
            assert self.process.poll() is None, self.log.read_text()
            return self.attempt("vm", "list").returncode == 0

        wait_for(answers, "the agent to start")
        return self

    def stop(self, kill=False):
        self.process.kill() if kill else self.process.terminate()
        return self.process.wait(timeout=30)

    def restart(self, *flags):
        self.stop()
        return self.start(*flags)

    @contextlib.contextmanager
    def stopped(self):
        """For less than three seconds, packets are held meanwhile. After that it counts as hung."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def close(self):
        """Takes the filters off every port, ends the agent, and checks all its replies."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            assert self.stop() == 0
        self("detach")
        api.check_trace(self.folder / "trace")

    def configure(self, text):
        self.config.write_text(textwrap.dedent(text))
        self("config", "reload")

    def attempt(self, *arguments, **options):
        command = [self.program, *map(str, arguments)]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=600, **options
        )

    def __call__(self, *arguments, **options):
        done = self.attempt(*arguments, **options)
        assert done.returncode == 0, f"xfilter {arguments}: {done.stderr}"
        return done.stdout

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def protect(self, guest, name="web", *flags):
        return self.json("vm", "protect", name, "--qmp", guest.qmp, "--tap", guest.tap, *flags)

    def cpu_seconds(self):
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def resident_bytes(self):
        """Its own, without the guests' memory that it maps."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    def vm(self, name="web"):
        return self.json("vm", "show", name)

    def counters(self, name="web"):
        return self.vm(name)["counters"]

    def senders_found(self, name="web"):
        """By the probe alone, or by a lookup."""
        counters = self.counters(name)
        return counters["probe_verdicts"] + counters["lookups"] - counters["unknown_senders"]

    def await_verdicts(self, name):
        """Until no packet is held, for a VM of which the kernel has dropped none."""

        def none_is_held():
            counters = self.counters(name)
            return counters["held"] == sum(
                counters[k] for k in ("released", "dropped", "overflowed")
            )

        wait_for(none_is_held, "the held packets to be decided")

    def rules(self):
        return self.json("rule", "list")

    def add_rule(self, text):
        return self.json("rule", "add", text)["id"]

    def replace_rules(self, lines):
        for rule in self.rules():
            self("rule", "del", rule["id"])
        (self.folder / "rules").write_text("\n".join(lines))
        self("rule", "import", self.folder / "rules")

    def events(self, kind=None):
        events = map(json.loads, self("events", "--json").splitlines())
        return [event for event in events if kind in (None, event["kind"])]

    def await_event(self, kind, count=1, timeout=60):
        return wait_for(lambda: self.events(kind)[count - 1 :], f"a {kind} event", timeout)[0]

    def observed(self):
        return self.json("rule", "list", "--observed")

    def log_text(self):
        return self.log.read_text()

    def senders(self):
        """The results that --log-senders has logged."""
        senders = []
        for proto, src_port, dst, dst_port, kind, rest in LOOKUP.findall(self.log_text()):
            sender = dict(re.findall(r'(\w+)="(.*?)"', rest))
            sender |= {name: int(value) for name, value in re.findall(r" (pid|uid)=(\d+)", rest)}
            sender["candidates"] = set(
                map(int, re.findall(r"\d+", rest.partition("candidates=")[2]))
            )
            flow = {
                "proto": proto,
                "src_port": int(src_port),
                "dst": dst,
                "dst_port": int(dst_port),
            }
            senders.append(sender | flow | {"kind": kind})
        return senders

    def await_rule(self, matching=lambda rule: True, timeout=None):
        def found():
            return next((r for r in self.rules() if r["origin"] == "auto" and matching(r)), None)

        return wait_for(found, "a generated rule", timeout or self.RULE_PATIENCE, self.POLL_EVERY)


class Remote(Agent):
    """An agent that runs in a guest which acts as a host."""

    def __init__(self, host, environment=""):
        self.host, self.prefix = host, environment

    def attempt(self, *arguments):
        command = f"{self.prefix} {shlex.join(['xfilter', *map(str, arguments)])}"
        text = self.host.run(f"{command} 2>/tmp/stderr; echo @$?; cat /tmp/stderr", timeout=300)
        stdout, status, stderr = re.fullmatch(r"(.*?)@(\d+)$\n?(.*)", text, re.S | re.M).groups()
        return subprocess.CompletedProcess(command, int(status), stdout, stderr)


class Nested(Remote):
    """An agent that the lab starts itself, in an emulated Xen or KVM host."""

    # Its guests are emulated twice over, and each command takes their CPU for half a second.
    RULE_PATIENCE, POLL_EVERY = 300, 1

    def __init__(self, host):
        super().__init__(host, "XFILTER_TRACE=/tmp/trace")
        host.run("rm -rf /var/lib/xfilter /tmp/trace; mkdir -p /etc/xfilter")
        host.write("/etc/xfilter/xfilter.toml", "")

    def start(self, *flags):
        self.job = self.host.spawn(shlex.join(["xfilter", "agent", *flags]))
        self.job.await_output("listening on")
        return self

    def stop(self, kill=False):
        return self.job.stop("KILL" if kill else "TERM")

    def log_text(self):
        return self.host.pipe(f"cat {self.job.log}").decode()

    def configure(self, text):
        self.host.write("/etc/xfilter/xfilter.toml", text)
        self("config", "reload")

    def close(self):
        print(*self.stop().splitlines()[-15:], sep="\n")
        self("detach")
        trace = self.host.folder / "trace"
        trace.write_bytes(self.host.pipe("cat /tmp/trace"))
        api.check_trace(trace)
