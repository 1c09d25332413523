"""Debian's etcd on the lab's loopback device, and agents that form a fleet with it."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from .agent import Agent
from .paths import ETCD, ETCDCTL
from .waiting import wait_for

PREFIX = "/xfilter/1/"
# Below the ports that the kernel hands out.
ports = itertools.count(23000, 2)


class Etcd:
    def __init__(self, members=1, authority=None, folder=None):
        self.folder = Path(tempfile.mkdtemp(prefix="etcd-", dir=folder))
        self.ports, self.processes = [next(ports) for _ in range(members)], {}
        self.scheme, self.tls = "https" if authority else "http", []
        self.environment = {"PATH": f"{ETCDCTL.parent}:{os.environ['PATH']}", "ETCDCTL_API": "3"}
        if authority:
            certificate, key = authority.issue("etcd")
            self.tls = ["--cert-file", certificate, "--key-file", key, "--client-cert-auth"]
            self.tls += ["--trusted-ca-file", authority.certificate]
            files = zip(
                ("CACERT", "CERT", "KEY"),
                (authority.certificate, *authority.issue("root")),
                strict=True,
            )
            self.environment |= {f"ETCDCTL_{name}": str(file) for name, file in files}
        self.start(*range(members))

    def urls(self, address="127.0.0.1", members=None):
        return ",".join(
            f"{self.scheme}://{address}:{self.ports[n]}" for n in members or range(len(self.ports))
        )

    def start(self, *members):
        peers = [f"http://127.0.0.1:{port + 1}" for port in self.ports]
        for n in members:
            command = [ETCD, "--name", f"m{n}", "--data-dir", self.folder / f"m{n}", *self.tls]
            command += ["--listen-client-urls", self.urls("0.0.0.0", [n])]
            command += ["--advertise-client-urls", self.urls(members=[n])]
            command += ["--listen-peer-urls", peers[n], "--initial-advertise-peer-urls", peers[n]]
            command += ["--initial-cluster", ",".join(f"m{k}={it}" for k, it in enumerate(peers))]
            with (self.folder / f"log{n}").open("a") as log:
                self.processes[n] = subprocess.Popen(command, env=self.environment, stderr=log)
        wait_for(lambda: self.attempt("get", "/").returncode == 0, "etcd to answer", 60)

    def kill(self, *members):
        for process in map(self.processes.pop, members):
            process.kill()
            process.wait()

    def stop(self):
        self.kill(*self.processes)
        shutil.rmtree(self.folder)

    def wipe(self):
        self.stop()
        self.folder.mkdir()
        self.start(*range(len(self.ports)))

    def back_up(self):
        self.kill(*self.processes)
        shutil.copytree(self.folder / "m0", self.folder / "backup")
        self.start(0)

    def restore(self):
        self.kill(*self.processes)
        shutil.rmtree(self.folder / "m0")
        (self.folder / "backup").rename(self.folder / "m0")
        self.start(0)

    def shell(self, script, **variables):
        environment = self.environment | {"ETCDCTL_ENDPOINTS": self.urls(members=self.processes)}
        return subprocess.run(
            ["bash", "-ec", script], env=environment | variables, capture_output=True, text=True
        )

    def attempt(self, *arguments):
        return self.shell(shlex.join(["etcdctl", *map(str, arguments)]))

    def __call__(self, *arguments):
        done = self.attempt(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def list(self, folder=""):
        return self("get", "--prefix", "--keys-only", PREFIX + folder).split()

    def statuses(self):
        return [it["Status"] for it in json.loads(self("endpoint", "status", "-w", "json"))]

    def leader(self):
        is_leader = (it["leader"] == it["header"]["member_id"] for it in self.statuses())
        return next(itertools.compress(self.processes, is_leader))

    def revision(self):
        return json.loads(self("get", "/", "-w", "json"))["header"]["revision"]

    def compact(self):
        self("compact", "--physical", self.revision())


class Member(Agent):
    """An agent that reaches etcd at an address of its own, so that it alone can be cut off."""

    numbers = itertools.count(256)

    def __init__(self, etcd, name):
        super().__init__()
        self.etcd, self.name = etcd, name
        self.address = "127.0.{}.{}".format(*divmod(next(self.numbers), 256))
        self.flags = ["--etcd", etcd.urls(self.address), "--host-name", name]

    def start(self, *flags):
        return super().start(*self.flags, *flags)

    def connected(self):
        wait_for(
            lambda: "xfilter_fleet_connected 1" in self("metrics"), f"{self.name} to reach etcd"
        )
        return self

    def _firewall(self, script):
        subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)

    def cut_off(self):
        """Its packets vanish, and neither side is told."""
        drops = f"ip daddr {self.address} drop; ip saddr {self.address} drop;"
        chain = f"chain output {{ type filter hook output priority 0; {drops} }}"
        self._firewall(f"table ip cut{self.address} {{ {chain}; }}")

    def reconnect(self):
        self._firewall(f"delete table ip cut{self.address}")

    def texts(self, *flags):
        return sorted(rule["text"] for rule in self.json("rule", "list", *flags))

    def hosts(self):
        return {host["name"]: host for host in self.json("fleet", "status")["hosts"]}


def await_agreement(*members):
    """Returns the rules, by id, once each member lists the same and has sent all its own."""

    def agreed():
        lists = [member.rules() for member in members]
        views = [{it["id"]: (it["text"], it["fleet"]["scope"]) for it in its} for its in lists]
        is_sent = all("xfilter_fleet_unsent_changes 0" in member("metrics") for member in members)
        return is_sent and all(view == views[0] for view in views) and [views[0]]

    return wait_for(agreed, "the hosts to agree", 60)[0]
