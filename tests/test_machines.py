"""Every shape of machine, and every way to change kernels."""

import json
import subprocess

import pytest
from lab import kernels, views
from lab.cases import one_quick
from lab.guest import Shape
from lab.network import HOST, OPEN_PORT
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for

pytestmark = pytest.mark.matrix

NUMA = [
    *("-object", "memory-backend-memfd,id=a,size=256M,share=on", "-numa", "node,cpus=0,memdev=a"),
    *("-object", "memory-backend-ram,id=b,size=256M", "-numa", "node,cpus=1,memdev=b"),
]
# What to ask of QEMU, and how the guest shows that it got it.
SHAPES = {
    "kpti": ({"command_line": "pti=on"}, "dmesg | grep 'tables isolation: enabled'"),
    "no-kaslr": ({"command_line": "nokaslr"}, "grep 'ffffffff81000000 T _text' /proc/kallsyms"),
    "4-vcpus": ({"cpus": 4}, "[ $(nproc) = 4 ]"),
    "above-hole": ({"memory_mib": 4096}, "grep '^100000000-.*System RAM' /proc/iomem"),
    "above-hole-unshared": (
        {"memory_mib": 4096, "shared_memory": False},
        "grep '^100000000-.*System RAM' /proc/iomem",
    ),
    "numa": (
        {"cpus": 2, "shared_memory": False, "more": tuple(NUMA)},
        "ls /sys/devices/system/node/node1",
    ),
}


def assert_followed(agent, guest, prefix=""):
    probed = sum(agent.counters()[name] for name in ("probe_verdicts", "probed_lookups"))
    scanner, rule = scan_until_blocked(agent, guest, f"{prefix} {nmap('-sT', HOST)}", 501)
    assert (rule["pid"], rule["uid"]) == (scanner.pid, 501)
    assert agent.vm()["kernel"] == guest.run("uname -r")
    counters = agent.counters()
    assert counters["probe_verdicts"] + counters["probed_lookups"] > probed + 10, counters
    scanner.stop("KILL")
    views.assert_same_processes(agent, guest)


def assert_read(agent, guest, proof):
    guest.await_shell().run(proof)
    # So that the first vCPU is caught in user mode.
    spinner = guest.spawn("taskset 1 sh -c 'while :; do :; done'")
    vm = agent.protect(guest)
    assert vm["kernel"] == guest.release, vm["reason"]
    spinner.stop("KILL")
    assert_followed(agent, guest, prefix=f"taskset {1 << guest.shape.cpus - 1}")


@pytest.mark.parametrize("name", one_quick(*SHAPES))
def test_machine_is_read(agent, own_guest, kernel, name):
    options, proof = SHAPES[name]
    assert_read(agent, own_guest(Shape(kernel, **options)), proof)


@pytest.mark.kernels_except("5.10")
@pytest.mark.slow
def test_five_level_paging_is_read(agent, own_guest, kernel):
    assert_read(agent, own_guest(Shape(kernel, cpu="qemu64,+la57")), "grep la57 /proc/cpuinfo")


@pytest.mark.slow
def test_hot_plugged_memory_is_read(agent, own_guest, kernel):
    guest = own_guest(Shape(kernel, command_line="memhp_default_state=online_kernel")).await_shell()
    agent.protect(guest)
    guest.monitor(
        "object-add", **{"qom-type": "memory-backend-memfd", "id": "more", "size": 1 << 30}
    )
    guest.monitor("device_add", driver="pc-dimm", memdev="more")
    wait_for(
        lambda: int(guest.run("grep MemTotal /proc/meminfo").split()[1]) > 1 << 20, "the new memory"
    )
    # The kernel allocates from its highest zone first, once its caches are used up.
    guest.run("hoard 100 200")
    assert_followed(agent, guest)


@pytest.mark.slow
def test_a_guest_is_followed_through_kexec_reboot_and_reset(agent, own_guest, kernel):
    guest = own_guest(Shape(kernel)).await_shell()
    agent.protect(guest)
    other = kernels.cached("6.12" if kernel != "6.12" else "6.1")
    for change, release in [
        (lambda: guest.kexec(other), other.release),
        (lambda: guest.send("reboot -f"), guest.release),
        (lambda: guest.monitor("system_reset"), guest.release),
    ]:
        change()
        assert_followed(agent, guest.await_shell())
        assert agent.vm()["kernel"] == release


def test_a_kernel_that_a_user_plants_in_ram_is_not_taken_for_the_real_one(agent, own_guest, kernel):
    image = kernels.cached("6.12" if kernel != "6.12" else "backport").image.read_bytes()
    packed = image[image.index(b"\x28\xb5\x2f\xfd", 0x4000) :]
    vmlinux = subprocess.run(["zstd", "-dc"], input=packed, capture_output=True).stdout
    assert vmlinux.startswith(b"\x7fELF") and b"\x9f\xeb\x01\x00" in vmlinux
    guest = own_guest(Shape(kernel)).await_shell()
    guest.pipe("as 501 sh -c 'cat >/tmp/a; cat /tmp/a /tmp/a /tmp/a >/tmp/b'", vmlinux)
    assert agent.protect(guest)["kernel"] == guest.release
    assert_followed(agent, guest)


@pytest.mark.slow
def test_recognising_a_large_guest_does_not_make_it_resident(agent, own_guest, kernel):
    guest = own_guest(Shape(kernel, memory_mib=16384)).await_shell()
    guest.monitor("stop")
    before = guest.resident_bytes()
    assert agent.protect(guest)["kernel"] == guest.release
    assert agent.json("ps", "web")
    assert guest.resident_bytes() == before < 2 << 30


def test_a_guest_that_cannot_be_read_keeps_header_rules_and_says_why(
    agent, own_guest, kernel, network
):
    guest = own_guest(Shape(kernel, command_line="rodata=off")).await_shell()
    assert "rodata=off" in agent.protect(guest)["reason"]
    assert "not recognised: the kernel has not write-protected itself" in agent("vm", "show", "web")
    assert "write-protected" in agent.attempt("ps", "web").stderr

    _, rule = scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)
    assert (rule["unattributed"], rule["text"]) == (
        True,
        f"deny ip {HOST} port * proto tcp vm web pid * uid * initiated",
    )
    assert len(network.probed()) <= 100
    assert json.loads(guest.run(f"client 198.51.100.2 {OPEN_PORT} 3 0", 501))["opened"] == 3
