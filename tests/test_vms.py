"""Protecting a VM, reading it, and letting it go."""

import json
import socket

import pytest
from lab import views
from lab.guest import Shape
from lab.kernels import output
from lab.network import HOST, HOST6, OPEN_PORT, links
from lab.paths import LOOKUPS
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for


@pytest.mark.every_kernel
def test_ps_and_sockets_equal_the_guests_own_view(agent, guest):
    server = guest.spawn("httpd -f -p 8000 -h /www", 33)
    guest.run("hoard 20 60")
    for proto, host in [("tcp", HOST), ("tcp", HOST6), ("udp", HOST), ("udp", HOST6)]:
        guest.spawn(f"stream {proto} {host} {OPEN_PORT} 1 100 1000", 502)
    guest.spawn(f"ping -c 100 {HOST}")
    guest.spawn("arping -c 100 -I eth0 192.0.2.1")
    wait_for(lambda: len(views.own_sockets(guest)) >= 67, "all sockets to be open")

    assert (server.pid, 33, "httpd") in views.assert_same_processes(agent, guest)
    assert {socket[1] for socket in views.assert_same_sockets(agent, guest)} == {
        "tcp",
        "udp",
        "raw",
        "packet",
    }
    assert agent("ps", "web").splitlines()[1].split() == ["1", "0", "console"]
    assert f"tcp listen [::]:8000 - {server.pid} 33 httpd" in " ".join(
        agent("sockets", "web").split()
    )


@pytest.mark.matrix
def test_every_lookup_method_names_the_oldest_holder(guest):
    guest.run("hoard 30 200")
    for proto, host in [("tcp", HOST6), ("udp", HOST), ("udp", HOST6)]:
        guest.spawn(f"stream {proto} {host} {OPEN_PORT} 1 100 1000", 502)
    # This nc hands its connection to a shell, which shares it with two children.
    guest.spawn(f"busybox nc {HOST} {OPEN_PORT} -e sh -c 'sleep 99 | sleep 99'", 503)
    wait_for(lambda: len(views.own_sockets(guest)) == 204, "all sockets to be open")

    holders = {socket[0]: socket[-1] for socket in views.own_sockets(guest)}
    named = {row["inode"]: row["named"] for row in json.loads(output(LOOKUPS, "agree", guest.qmp))}
    assert named == {inode: [pid] * 4 for inode, pid in holders.items()}


def test_a_process_name_cannot_drive_the_terminal(agent, guest):
    job = guest.spawn(
        r"""sh -c 'printf "\033[2J\n\377" >/proc/self/comm; while sleep 9; do :; done'"""
    )
    wait_for(
        lambda: f"{job.pid} 0 \\x1b[2J\\x0a\\xff" in " ".join(agent("ps", "web").split()),
        "the name",
    )


def loaded_programs():
    return {program["id"] for program in json.loads(output("bpftool", "--json", "prog", "show"))}


@pytest.mark.parametrize("flags", [(), ("--attach", "clsact")], ids=["tcx", "clsact"])
def test_unprotect_leaves_no_program_pin_or_device(agent, unprotected, flags):
    agent.restart(*flags)
    pins = agent.run_dir / "bpf"
    programs, devices, files = loaded_programs(), links(), set(pins.rglob("*"))
    agent.protect(unprotected)
    agent.add_rule("deny vm web")
    ours = loaded_programs() - programs
    assert len(ours) >= 4 and links() > devices and set(pins.rglob("*")) > files

    agent("vm", "unprotect", "web")
    assert json.loads(unprotected.run(f"client {HOST} {OPEN_PORT} 1 0"))["opened"] == 1
    assert (links(), set(pins.rglob("*")), agent.json("vm", "list")) == (devices, files, [])
    wait_for(lambda: not ours & loaded_programs(), "the kernel to free the programs")


def test_only_the_guests_own_tap_is_filtered_and_only_once(agent, guest):
    assert agent.protect(guest)["name"] == "web"
    for name, tap, message in [
        ("db", "uplink0", "is not a tap of that QEMU"),
        ("db", guest.tap, "web is already protected"),
    ]:
        done = agent.attempt("vm", "protect", name, "--qmp", guest.qmp, "--tap", tap)
        assert done.returncode == 1 and message in done.stderr
    assert [vm["name"] for vm in agent.json("vm", "list")] == ["web"]


def test_a_taken_monitor_is_explained_and_stops_no_verdict(agent, guest):
    with socket.socket(socket.AF_UNIX) as other_client:
        other_client.connect(str(guest.qmp))
        other_client.recv(1000)
        assert (
            "serves one client at a time"
            in agent.attempt("vm", "protect", "db", "--qmp", guest.qmp, "--tap", guest.tap).stderr
        )
        scanner, rule = scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)
        assert rule["pid"] == scanner.pid
        assert scanner.pid in {process["pid"] for process in agent.json("ps", "web")}


@pytest.mark.slow
def test_a_vm_is_stored_by_uuid_and_followed_from_boot_to_boot(agent, own_guest, kernel):
    uuid = "6f1c2a52-0c3e-4a55-9d0b-3f6f1f0a7c11"
    guest = own_guest(Shape(kernel, more=("-uuid", uuid, "-S")))
    vm = agent.protect(guest)
    assert (vm["kernel"], vm["uuid"]) == (None, uuid)
    assert "still booting" in vm["reason"]
    agent.add_rule("deny vm web uid 666")
    assert f"vm {uuid} " in agent("rule", "export")

    for _ in range(2):
        guest.monitor("cont")
        guest.await_shell()
        scanner, rule = scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)
        assert (rule["vm"], rule["pid"]) == ("web", scanner.pid)
        guest.stop()
        wait_for(lambda: agent.vm()["kernel"] is None, "the end of the guest to be noticed")
        guest.start()
