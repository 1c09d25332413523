"""No VM's thread holds up another's, or waits for the host's network while packets wait for it."""

import contextlib
import ctypes
import os
import re
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lab import api
from lab.network import checked, libc
from lab.readers import metrics
from lab.waiting import wait_for

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


def thread_named(agent, name):
    threads = Path(f"/proc/{agent.process.pid}/task").iterdir()
    (thread,) = (it for it in threads if (it / "comm").read_text().strip() == name)
    return thread


@contextlib.contextmanager
def frozen(agent, name):
    """One thread stands still, at a moment when it sleeps and so holds no lock."""
    thread = thread_named(agent, name)

    def trace(request):
        checked(libc.ptrace(request, int(thread.name), ctypes.c_void_p(), ctypes.c_void_p()))

    wait_for(lambda: "poll" in (thread / "wchan").read_text(), "the thread to sleep")
    trace(PTRACE_SEIZE)
    trace(PTRACE_INTERRUPT)
    os.waitpid(int(thread.name), WAIT_FOR_THREADS)
    try:
        yield
    finally:
        trace(PTRACE_DETACH)


def test_a_stuck_thread_stops_no_expiry_or_metrics_and_starves_the_watchdog(agent, native_vm):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(agent.folder / "notify"))
        agent.environment["NOTIFY_SOCKET"] = str(agent.folder / "notify")
        native_vm(agent.restart(), "stuck")
        web = native_vm(agent, "web")
        agent("rule", "add", "deny port 1", "--ttl", "3s")

        def is_pinged(within):
            systemd.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while systemd.recv(100):
                    pass
            systemd.settimeout(within)
            with contextlib.suppress(TimeoutError):
                return b"WATCHDOG=1" in systemd.recv(100)

        with frozen(agent, "stuck"):
            agent.await_event("rule-expired", timeout=15)
            assert web.reaches(1)
            assert 'xfilter_packets_total{vm="web"}' in metrics(agent("metrics"))
            assert [vm["phase"] for vm in agent.json("vm", "list")] == ["failed", "detection"]
            assert agent.await_event("unattended")["vm"] == "stuck"
            assert not is_pinged(6)
            assert "its thread does not answer" in agent.attempt("doctor").stdout
        assert is_pinged(10)


def test_a_domain_that_is_slow_to_attach_keeps_no_other_from_starting(agent, network):
    uuids = {name: uuid.uuid4() for name in ("slow", "other")}

    def start(name, number):
        tap = network.add_tap(network.add_host())
        nic = f"<interface type='ethernet'><target dev='{tap}'/></interface>"
        about = f"<name>{name}</name><uuid>{uuids[name]}</uuid><devices>{nic}</devices>"
        xml = f"<domain type='qemu' id='{number}'>{about}</domain>"
        return api.request(agent, "POST", "/v1/libvirt/starting", xml, "text/plain")

    agent.config.write_text('[libvirt]\nprotect = ["*"]\nuri = "qemu+unix:///system?socket=/none"')
    agent.restart()
    assert start("slow", 1) == (200, True)
    with ThreadPoolExecutor() as hooks, frozen(agent, "slow"):
        waiting = hooks.submit(start, "slow", 2)
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
        assert hooks.submit(start, "other", 3).result(10) == (200, True)
    assert waiting.result() == (200, True)


@pytest.mark.parametrize("hook", ["tcx", "clsact"])
def test_ports_are_checked_off_the_vms_thread(agent, native_vm, hook):
    native_vm(agent.restart("--attach", hook), "web")
    trace = agent.folder / "strace"
    command = ["strace", "-fqo", trace, "-etrace=bpf,ioctl,socket", "-p", str(agent.process.pid)]
    subprocess.run(["timeout", "2.5", *command], check=False)
    # Each of these waits for the kernel's lock on the network's configuration.
    locking = re.findall(r"(?m)^(\d+) .*(?:BPF_PROG_QUERY|TUNGETIFF|AF_NETLINK)", trace.read_text())
    assert set(locking) == {thread_named(agent, "port watch").name}
