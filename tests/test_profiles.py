"""Profiles that are built from files."""

import json
import lzma
import shutil

import pytest
from lab import kernels, views
from lab.agent import Agent
from lab.kernels import output
from lab.network import HOST
from lab.paths import REPO
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for


@pytest.fixture
def kernel_files(unprotected, tmp_path):
    """The guest's BTF, and a System.map from this boot."""
    btf, symbols = tmp_path / "btf", tmp_path / f"System.map-{unprotected.release}"
    btf.write_bytes(unprotected.pipe("cat /sys/kernel/btf/vmlinux"))
    symbols.write_bytes(unprotected.pipe("cat /proc/kallsyms"))
    return btf, symbols


def build(agent, btf, symbols, *more):
    return agent.json("profile", "build", "--btf", btf, "--system-map", symbols, *more)["path"]


def assert_protects_alone(agent, guest, build_profile):
    vm = agent.restart("--no-discovery").protect(guest)
    assert vm["kernel"] is None and "no stored profile" in vm["reason"]
    build_profile()
    (stored,) = agent.json("profile", "list")
    wait_for(lambda: agent.vm()["profile"] == stored["name"], "the new profile to be taken up", 10)
    own, trial = agent.json("profile", "verify", "web")
    assert (own["fits"], trial["fits"], trial["differences"]) == (True, True, [])
    scanner, rule = scan_until_blocked(agent, guest, nmap("-sT", HOST), 501)
    assert rule["pid"] == scanner.pid
    scanner.stop("KILL")
    views.assert_same_processes(agent, guest)
    return stored


@pytest.mark.matrix
def test_btf_and_a_system_map_make_a_profile(agent, unprotected, kernel_files):
    stored = assert_protects_alone(agent, unprotected, lambda: build(agent, *kernel_files))
    assert stored["release"] == unprotected.release
    assert "task_struct.tasks" in agent("profile", "show", stored["name"])


def test_btf_alone_makes_a_profile_however_it_is_packed(agent, unprotected, kernel_files, tmp_path):
    btf, name = kernel_files[0], f"{unprotected.release}.btf"
    shutil.copy(btf, tmp_path / name)
    (tmp_path / f"{name}.xz").write_bytes(lzma.compress(btf.read_bytes(), preset=0))
    output("tar", "-I", "xz -0", "-cf", f"{name}.tar.xz", name, cwd=tmp_path)
    built = []
    for ending in "", ".xz", ".tar.xz":
        agent("profile", "build", "--btf", tmp_path / f"{name}{ending}")
        built.append(agent.json("profile", "show", unprotected.release))
    assert built[0] == built[1] == built[2]
    assert (built[0]["symbols"], built[0]["widths"]["sock.sk_protocol"]) == ({}, 16)
    agent.protect(unprotected)
    _, trial = agent.json("profile", "verify", "web")
    assert (trial["profile"], trial["fits"], trial["differences"]) == (
        unprotected.release,
        True,
        [],
    )

    (tmp_path / "1.btf.xz").write_bytes(lzma.compress(bytes(65 << 20), preset=0))
    (tmp_path / "2.btf.tar.xz").write_bytes((tmp_path / f"{name}.tar.xz").read_bytes()[:9999])
    for file, message in (
        (btf, "--release"),
        ("1.btf.xz", "64 MiB"),
        ("2.btf.tar.xz", "cut short"),
    ):
        done = agent.attempt("profile", "build", "--btf", tmp_path / file)
        assert done.returncode == 1 and message in done.stderr


@pytest.mark.debug_package
def test_debians_debug_package_makes_a_profile(agent, unprotected, kernel):
    vmlinux = kernels.debug_vmlinux(kernel)
    stored = assert_protects_alone(agent, unprotected, lambda: agent("profile", "build", vmlinux))
    assert stored["banner"] == unprotected.run("cat /proc/version")
    assert bytes.fromhex(stored["build_id"]) in unprotected.pipe("cat /sys/kernel/notes")
    assert (agent.state_dir / "profiles" / f"{stored['name']}.json").stat().st_size < 10_000


@pytest.mark.matrix
def test_offsets_come_from_dwarf_through_pahole(agent, kernel_files, tmp_path):
    # The kernel's own types, compiled to DWARF, and one variable for each symbol that is needed.
    from_btf = agent.json("profile", "show", build(agent, *kernel_files))
    (tmp_path / "vmlinux.h").write_text(
        output("bpftool", "btf", "dump", "file", kernel_files[0], "format", "c")
    )
    source = ['#include "vmlinux.h"', 'char linux_banner[512] = "Linux version 9.9 (made up)";']
    names = from_btf["symbols"].keys() - {"linux_banner", "_text"}
    source += [f'long variable{n} asm("{name}") = 1;' for n, name in enumerate(names)]
    (tmp_path / "kernel.c").write_text("\n".join([*source, "void _text(void) {}"]))
    flags = [
        "-w",
        "-g",
        "-fms-extensions",
        "-fno-eliminate-unused-debug-types",
        "-nostdlib",
        "-static",
        "-Wl,-e_text",
    ]
    output("cc", *flags, "-o", tmp_path / "vmlinux", tmp_path / "kernel.c")

    agent("profile", "build", tmp_path / "vmlinux", "--output", tmp_path / "dwarf.json")
    from_dwarf = agent.json("profile", "show", tmp_path / "dwarf.json")
    assert (from_dwarf["release"], from_dwarf["layout"]) == ("9.9", from_btf["layout"])


@pytest.mark.parametrize(
    "member", ["task_struct.tasks", "task_struct.tgid", "task_struct.comm", "sock.sk_socket"]
)
def test_a_profile_that_does_not_fit_is_refused(agent, unprotected, kernel_files, member):
    unprotected.run("hoard 2 8")
    with open(build(agent, *kernel_files), "r+") as file:
        profile = json.load(file)
        profile["layout"][member] += 64
        file.seek(0)
        json.dump(profile, file)
        file.truncate()
    vm = agent.restart("--no-discovery").protect(unprotected)
    assert vm["kernel"] is None and "is refused" in vm["reason"]
    done = agent.attempt("profile", "verify", "web")
    assert done.returncode == 1 and "does not fit" in done.stdout


def test_a_profile_for_another_kernel_is_not_used(agent, unprotected, kernel_files):
    build(agent, *kernel_files, "--release", "6.0.0-other")
    assert "no stored profile" in agent.restart("--no-discovery").protect(unprotected)["reason"]


def test_a_profile_of_format_1_is_read_and_bad_files_are_explained(tmp_path):
    agent = Agent()
    sample = REPO / "tests/fixtures/profile-1.json"
    assert agent.json("profile", "show", sample) == json.loads(sample.read_text())

    folder = agent.state_dir / "profiles"
    folder.mkdir(parents=True)
    (folder / "a.json").write_bytes(b"\xef\xbb\xbf" + sample.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "b.json").write_text('{"format": 2}')
    (folder / "c.json").write_text(sample.read_text().replace("task_struct.tgid", "other"))
    problems = [profile["problem"] for profile in agent.json("profile", "list")]
    assert problems == [
        None,
        "it has format 2, and this xFilter reads format 1",
        "the kernel lacks task_struct.tgid",
    ]

    placeholder = tmp_path / "System.map-1"
    placeholder.write_text("ffffffffffffffff B The real System.map is in the debug package\n")
    for arguments, message in [
        ([kernels.cached("6.1").image], "not an x86-64 vmlinux"),
        ([shutil.which("true")], "stripped of its kernel symbols"),
        (["--btf", sample, "--system-map", placeholder], "is a placeholder"),
    ]:
        done = agent.attempt("profile", "build", *arguments)
        assert done.returncode == 1 and message in done.stderr
