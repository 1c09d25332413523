"""The datapath on the kernels that hosts run, for which a guest stands in, and their compilers."""

import os
import re

import pytest
from lab.cases import one_quick
from lab.guest import Shape
from lab.kernels import output
from lab.paths import REPO


def assert_verdicts_pass(host, chosen, environment="", program="verdicts"):
    built = (REPO / "target/release/deps").glob(f"{program}-*")
    tests = max((path for path in built if os.access(path, os.X_OK)), key=os.path.getmtime)
    host.load_modules("tun", "sch_ingress", "cls_bpf")
    host.install(program, tests)
    report = host.run(f"{environment} {program} --test-threads 1 {chosen}", timeout=1800)
    assert re.search(r"test result: ok\. [1-9]", report)


@pytest.mark.late
@pytest.mark.every_kernel
@pytest.mark.parametrize(
    "chosen",
    ["failing_closed", pytest.param("--skip failing_closed", marks=pytest.mark.slow)],
    ids=["one case", "the rest"],
)
def test_the_programs_load_and_decide_on_each_kernel(shared_guest, kernel, chosen):
    assert_verdicts_pass(shared_guest(Shape(kernel)), chosen)


@pytest.mark.late
@pytest.mark.every_kernel
@pytest.mark.parametrize("chosen", one_quick("nothing_is_read", "--skip nothing_is_read"))
def test_the_probe_runs_on_each_kernel(shared_guest, kernel, chosen):
    assert_verdicts_pass(shared_guest(Shape(kernel)), chosen, program="probe")


@pytest.mark.late
@pytest.mark.parametrize("cpus", one_quick(20, 136))
def test_a_host_with_many_cpus_loses_no_flow(own_guest, kernel, cpus):
    # It boots on one of them, as emulating all at once takes minutes.
    host = own_guest(Shape(kernel, 1024, cpus=cpus, command_line="maxcpus=1")).await_shell()
    assert_verdicts_pass(host, "many_cpus", "XFILTER_PLUG_CPUS=1")


@pytest.mark.slow
def test_the_programs_load_as_debian_13s_compiler_makes_them(tmp_path):
    headers = next(REPO.glob("target/release/build/libbpf-sys-*/out/include"))
    flags = ["-target", "bpf", "-mcpu=v3", "-O2", "-g", "-Wall", "-Wextra", "-Werror"]
    flags += [f"-I{headers}", "-I/usr/include/x86_64-linux-gnu"]
    flags += ["-ffreestanding", f"-I{REPO}/inspector/include"]
    source = REPO / "dom0-agent/datapath/bpf/port.bpf.c"
    built, pins = tmp_path / "port.o", tmp_path / "pins"
    output("clang-19", *flags, "-DANY_OFFSET=8", "-c", source, "-o", built)
    pins.mkdir()
    output("mount", "-t", "bpf", "pins", pins)
    try:
        output("bpftool", "prog", "loadall", built, pins / "all")
        assert (pins / "all/xf_from_guest").exists()
    finally:
        output("umount", pins)
