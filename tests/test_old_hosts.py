"""The datapath on the kernels that hosts run, with a guest standing in for the host."""

import os

import pytest
from lab.guest import Shape
from lab.paths import REPO


@pytest.mark.every_kernel
def test_the_programs_load_and_decide_on_each_kernel(shared_guest, kernel):
    built = (REPO / "target/release/deps").glob("verdicts-*")
    tests = max((path for path in built if os.access(path, os.X_OK)), key=os.path.getmtime)
    host = shared_guest(Shape(kernel))
    host.load_modules("tun", "sch_ingress", "cls_bpf")
    host.install("verdicts", tests)
    assert "test result: ok." in host.run("verdicts --test-threads 1", timeout=600)
