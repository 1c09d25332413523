"""What the host's kernel says that an agent and its BPF programs have used."""

import contextlib
import ctypes
import json
import os
import re
from pathlib import Path

from lab.kernels import output
from lab.network import libc

SYS_BPF, BPF_ENABLE_STATS = 321, 32


@contextlib.contextmanager
def timing_programs():
    """Meanwhile the kernel reads its clock around each run of a BPF program."""
    descriptor = libc.syscall(SYS_BPF, BPF_ENABLE_STATS, ctypes.byref(ctypes.c_uint32(0)), 4)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "cannot switch on BPF statistics")
    try:
        yield
    finally:
        os.close(descriptor)


def programs(agent):
    """The files in which the kernel describes them."""
    folder = Path(f"/proc/{agent.process.pid}")

    def is_program(descriptor):
        with contextlib.suppress(FileNotFoundError):
            return "bpf-prog" in os.readlink(descriptor)

    return [folder / "fdinfo" / it.name for it in (folder / "fd").iterdir() if is_program(it)]


def number(file, name):
    return int(re.search(rf"^{name}:\s*(\d+)", file.read_text(), re.M)[1])


def cpu_seconds(agent):
    """The agent's threads, and its programs while `timing_programs` lasts."""
    return agent.cpu_seconds() + sum(number(it, "run_time_ns") for it in programs(agent)) / 1e9


def resident_megabytes(agent):
    """With its program's and libraries' pages, and without guests' RAM and BPF maps."""
    mappings = Path(f"/proc/{agent.process.pid}/smaps").read_text()
    sizes = re.findall(r"^[0-9a-f]+-[0-9a-f]+ (.*?)$.*?^Rss:\s*(\d+)", mappings, re.M | re.S)
    return sum(int(kb) for what, kb in sizes if not re.search("memfd:|bpf-map", what)) * 1024 / 1e6


def peak_megabytes(agent):
    return number(Path(f"/proc/{agent.process.pid}/status"), "VmHWM") * 1024 / 1e6


def bpf_megabytes(agent):
    """The kernel's memory for its maps, and for its programs."""
    own = {number(file, "prog_id") for file in programs(agent)}
    loaded = [it for it in json.loads(output("bpftool", "-j", "prog")) if it["id"] in own]
    used = {map_id for program in loaded for map_id in program.get("map_ids", [])}
    maps = [it for it in json.loads(output("bpftool", "-j", "map")) if it["id"] in used]
    return [sum(it["bytes_memlock"] for it in some) / 1e6 for some in (maps, loaded)]
