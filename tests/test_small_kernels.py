"""Kernels with options that other distributions choose. They pass test_senders.py too."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
from lab import kernels, views
from lab.guest import Shape
from lab.kernels import output
from lab.network import HOST, HOST6
from lab.scans import nmap, scan_until_blocked
from lab.small_kernels import OPTIONS
from lab.waiting import wait_for

pytestmark = pytest.mark.small_kernel


def assert_named(agent, guest, scan, uid, host=HOST):
    scanner, rule = scan_until_blocked(agent, guest, nmap(scan, host), uid)
    assert rule["pid"] == scanner.pid
    scanner.stop("KILL")


@pytest.mark.parametrize("name", OPTIONS)
def test_every_symbol_that_is_found_is_where_the_build_put_it(agent, shared_guest, name, tmp_path):
    guest, kernel = shared_guest(Shape(name)), kernels.cached(name)
    btf = kernel.detached_btf or tmp_path / "btf"
    if not kernel.detached_btf:
        btf.write_bytes(guest.pipe("cat /sys/kernel/btf/vmlinux"))
    (tmp_path / f"{kernel.release}.btf").symlink_to(btf)
    agent.configure(f"[profiles]\nbtf = '{tmp_path}'")
    assert agent.protect(guest)["sender_path"] == "probe"
    views.assert_same_processes(agent, guest)

    (kept,) = agent.run_dir.glob("profiles/*/*.json")
    found = json.loads(kept.read_text())[0]["symbols"]
    lines = map(str.split, (kernel.root / "System.map").read_text().splitlines())
    built = {symbol.split(".")[0]: int(address, 16) for address, _, symbol in lines}
    assert found == {symbol: built[symbol] - built["_text"] for symbol in found}
    assert {"init_top_pgt", "socket_file_ops", "modules", "cgrp_dfl_root"} <= found.keys()
    assert ("btf_modules" in found) == (not kernel.detached_btf)


@pytest.mark.parametrize("name", ["modular", "exports"])
@pytest.mark.parametrize("lookup", ["probe", "tables"])
def test_a_scanner_that_needs_a_module_loaded_is_named(agent, own_guest, name, lookup):
    guest = own_guest(Shape(name)).await_shell()
    guest.run("rmmod af_packet")
    agent.restart("--lookup", lookup).protect(guest)
    guest.run("insmod /modules/*af_packet.ko")
    assert_named(agent, guest, "-sS --send-eth", 0)
    assert_named(agent, guest, "-sS -6", 0, HOST6)
    assert len(agent.events("kernel-recognised")) == 1


@pytest.mark.parametrize("name", ["no-btf", "bare"])
def test_a_guest_is_matched_to_its_btf_in_a_folder(agent, shared_guest, name, tmp_path):
    guest, kernel = shared_guest(Shape(name)), kernels.cached(name)
    agent.protect(guest)
    assert "read: 0 of 1\n  web: Linux" in agent("vm", "list")
    assert "set profiles.btf" in agent.vm()["reason"]

    other_map = kernels.cached("modular").root / "System.map"
    files = ["--btf", kernel.detached_btf, "--system-map", other_map, "--release", kernel.release]
    stored = Path(agent.json("profile", "build", *files)["path"])
    wait_for(lambda: "it is for another build" in agent.protect(guest)["reason"], "a refusal", 10)
    stored.write_text("{")
    wait_for(lambda: "it is not a profile" in agent.protect(guest)["reason"], "a refusal", 10)
    stored.unlink()

    def reason_becomes(words):
        agent.configure(f"[profiles]\nbtf = '{tmp_path}/hub'")
        wait_for(lambda: words in (agent.vm()["reason"] or "none"), f"the reason {words}", 10)

    reason_becomes("cannot be searched")
    ours, other = (tmp_path / f"hub/debian/{it}/x86_64" for it in (12, 13))
    for folder in ours, other:
        folder.mkdir(parents=True)
    reason_becomes(f"put {kernel.release}.btf or")

    # The same release, from a build with other options.
    file = f"{kernel.release}.btf"
    wrong = shared_guest(Shape("modular")).pipe("cat /sys/kernel/btf/vmlinux")
    (other / f"{file}.xz").write_bytes(lzma.compress(wrong, preset=0))
    reason_becomes("is refused")

    shutil.copy(kernel.detached_btf, tmp_path / file)
    output("tar", "-cJf", ours / f"{file}.tar.xz", file, cwd=tmp_path)
    reason_becomes("none")
    assert agent.vm()["profile"] == f"{ours / file}.tar.xz"
    assert agent("vm", "list").rstrip().endswith("read: 1 of 1")
    assert_named(agent, guest, "-sT", 501)

    # What the agent remembers of a file does not outlast it.
    (ours / f"{file}.tar.xz").unlink()
    assert "is refused" in agent.restart().protect(guest)["reason"]
