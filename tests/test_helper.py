"""Development mode: the inspector in a process of its own, on the host or in a helper VM."""

import json
import signal
import socket
import subprocess

import pytest
from lab import churn
from lab.cases import one_quick
from lab.guest import Shape
from lab.network import HOST, HOST6, OPEN_PORT
from lab.paths import HELPER
from lab.scans import (
    PATIENT,
    assert_only_the_scanner_is_stopped,
    assert_scan_is_stopped,
    connections,
    nmap,
    opens,
)
from lab.waiting import wait_for

CONFIG = '[vm.web]\nbackend = "helper"\n'


class OnHost:
    SCAN = "-sT"

    def __init__(self, agent):
        self.command = [HELPER, agent.run_dir / "helper.sock"]

    def start(self):
        self.process = subprocess.Popen(self.command)

    def signal(self, name):
        self.process.send_signal(signal.Signals[f"SIG{name}"])
        if name == "KILL":
            self.process.wait()


class InVm:
    COMMAND = "xfilter-helper /dev/vport*p1"
    SCAN = PATIENT

    def __init__(self, agent, start_guest, kernel):
        channel = f"socket,id=agent,path={agent.run_dir}/helper.sock,reconnect=1"
        more = ("-device", "virtio-serial-pci", "-chardev", channel)
        more += ("-device", "virtserialport,chardev=agent,name=xfilter")
        self.vm = start_guest(Shape(kernel, more=more)).await_shell()
        self.vm.load_modules("virtio_console")
        self.vm.install("xfilter-helper", HELPER)

    def start(self):
        self.job = self.vm.spawn(self.COMMAND)

    def signal(self, name):
        self.job.stop(name) if name == "KILL" else self.vm.run(f"kill -{name} {self.job.pid}")


def await_helper(agent):
    wait_for(lambda: (vm := agent.vm())["kernel"] and not vm["inspector_note"], "the helper")


@pytest.fixture
def helper(request, agent, guest, own_guest, kernel):
    agent.configure(CONFIG)
    helper = OnHost(agent) if request.param == "process" else InVm(agent, own_guest, kernel)
    helper.start()
    await_helper(agent)
    yield helper
    helper.signal("KILL")


@pytest.mark.parametrize("helper", one_quick("vm", "process"), indirect=True)
def test_a_scan_is_stopped_and_the_helper_restarts_under_traffic(agent, guest, network, helper):
    assert agent.vm()["inspector"] == "helper"
    assert_only_the_scanner_is_stopped(agent, guest, helper.SCAN)
    guest.end_jobs()
    counters = agent.counters()
    assert counters["helper_lookups"] == counters["lookups"] > 50

    agent.add_rule(f"deny ip {HOST} vm web uid 666")
    transfer = guest.spawn(f"stream tcp {HOST} {OPEN_PORT} 1000 100000 5", 501)
    client = guest.spawn(f"client {HOST} {OPEN_PORT} 100000 5", 502)
    for _ in range(3):
        served = agent.counters()["helper_lookups"]
        wait_for(lambda served=served: agent.counters()["helper_lookups"] > served + 3, "lookups")
        helper.signal("KILL")
        network.await_traffic()
        helper.start()
        await_helper(agent)
    assert transfer.is_running() and json.loads(client.stop())["opened"] > 9
    assert (opens(guest, 501), opens(guest, 666)) == (True, False)
    assert_scan_is_stopped(agent, guest, nmap(helper.SCAN, HOST6))


@pytest.mark.slow
@pytest.mark.parametrize("helper", ["process", "vm"], indirect=True)
@pytest.mark.parametrize("ending", ["STOP", "KILL"])
@pytest.mark.parametrize("setting", ["open", "closed"])
def test_a_crash_or_hang_costs_only_on_failure(agent, guest, network, helper, setting, ending):
    agent.configure(CONFIG + f'on-failure = "{setting}"')
    agent.add_rule(f"deny ip {HOST} vm web uid 666")
    guest.spawn(f"stream tcp {HOST} {OPEN_PORT} 1000 100000 5", 501)
    guest.spawn(f"stream udp {HOST} 9 1 100000 5", 666)
    network.await_traffic()
    wait_for(lambda: agent.rules()[0]["hits"], "the datagrams to be denied")

    helper.signal(ending)
    assert "on-failure applies" in agent.await_event("helper-lost")["message"]
    assert [opens(guest, uid) for uid in (501, 666)] == [setting == "open"] * 2
    assert opens(guest, 666, HOST6)
    network.await_traffic()
    assert network.probed() == set()
    assert agent.vm()["inspector_note"] and "PROBLEM" in agent.attempt("doctor").stdout

    helper.signal("CONT") if ending == "STOP" else helper.start()
    agent.await_event("helper-back")
    assert (opens(guest, 501), opens(guest, 666)) == (True, False)


def test_without_a_helper_a_scan_makes_no_rule_against_everyone(agent, guest):
    agent.configure(CONFIG)
    guest.run(nmap("-sT", HOST, "1-200"), 501)
    assert agent.events("attack-suspected") and agent.events("helper-lost")
    assert (agent.rules(), connections(guest, 502, 3)["opened"]) == ([], 3)


@pytest.mark.slow
@pytest.mark.parametrize("helper", ["process", "vm"], indirect=True)
def test_the_helper_finds_a_new_agent(agent, guest, helper):
    await_helper(agent.restart())
    assert_scan_is_stopped(agent, guest, nmap(helper.SCAN, HOST))


@pytest.mark.slow
@pytest.mark.parametrize("helper", ["vm"], indirect=True)
def test_a_helper_that_restarts_while_a_batch_waits_serves_on(agent, guest, helper):
    agent.add_rule(f"deny ip {HOST} vm web uid 666")
    guest.spawn(f"client {HOST} {OPEN_PORT} 100000 0", 502)
    for _ in range(10):
        pid = helper.vm.run(
            f"kill -KILL {helper.job.pid}; {InVm.COMMAND} >/dev/null 2>&1 & echo $!"
        )
        helper.job.pid, served = int(pid), agent.counters()["helper_lookups"]
        wait_for(lambda served=served: agent.counters()["helper_lookups"] > served + 3, "lookups")


@pytest.mark.slow
def test_no_wrong_process_is_named_from_copies(agent, own_guest, kernel):
    guest = own_guest(Shape(kernel, cpus=2)).await_shell()
    agent.restart(*churn.AGENT_FLAGS).configure(CONFIG)
    agent.protect(guest)
    helper = OnHost(agent)
    helper.start()
    await_helper(agent)
    assert churn.assert_nobody_wrong_is_named(agent, guest, 600) >= 2800
    helper.signal("KILL")


def test_a_helper_that_is_ahead_gets_its_offsets_and_its_text_stays_text(agent, guest):
    agent.restart("--log-senders").configure(CONFIG)
    agent.add_rule("deny vm web uid 666")
    symbol = guest.run("grep -w pid_max /proc/kallsyms")
    with socket.socket(socket.AF_UNIX) as channel:
        channel.settimeout(30)
        channel.connect(str(agent.run_dir / "helper.sock"))
        messages = (json.loads(line) for line in channel.makefile() if line.strip())

        def ask(message):
            channel.sendall(b"no JSON\n" + json.dumps(message).encode() + b"\n")
            return next(messages)

        assert next(messages) == "hello"
        channel.sendall(b'{"hello": {"protocol": 99}}\n')
        wait_for(lambda: "protocol 99" in (agent.vm()["inspector_note"] or ""), "the refusal")
        guest.spawn(f"client {HOST} {OPEN_PORT} 1000 50", 501)
        batch = ask({"hello": {"protocol": 2}})["batch"]

        names = {"symbols": ["pid_max"], "layout": ["cred.gid", "cred.nothing"]}
        kernel = ask({"describe": {"batch": batch["number"], "names": names}})["kernel"]
        layout = kernel["profile"]["layout"]
        assert layout["cred.gid"] == layout["cred.uid"] + 32 and "cred.nothing" not in layout
        address = kernel["text"] + kernel["profile"]["symbols"]["pid_max"]
        assert f"{address:x}" in symbol

        task = {"pid": 7, "uid": 8, "comm": "a\x1b[2J\n", "start_ns": 1, "gid": 9}
        who = {"Process": {"task": task, "parents": [], "cgroup": None, "image": 1, "raw": False}}
        found = {"who": who, "accepted": False, "transient": False, "candidates": []}
        found |= {"suspects": [], "abandoned": False}
        senders = {"Ok": [found] * len(batch["queries"])}
        ask({"senders": {"batch": batch["number"], "senders": senders}})
    wait_for(lambda: r"a\x1b[2J\x0a" in [it.get("comm") for it in agent.senders()], "the name")
