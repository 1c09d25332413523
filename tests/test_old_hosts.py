"""The datapath on the kernels that hosts run, with a guest standing in for the host."""

import os
import re

import pytest
from lab.guest import Shape
from lab.paths import REPO


@pytest.mark.late
@pytest.mark.every_kernel
@pytest.mark.parametrize(
    "chosen",
    ["failing_closed", pytest.param("--skip failing_closed", marks=pytest.mark.slow)],
    ids=["one case", "the rest"],
)
def test_the_programs_load_and_decide_on_each_kernel(shared_guest, kernel, chosen):
    built = (REPO / "target/release/deps").glob("verdicts-*")
    tests = max((path for path in built if os.access(path, os.X_OK)), key=os.path.getmtime)
    host = shared_guest(Shape(kernel))
    host.load_modules("tun", "sch_ingress", "cls_bpf")
    host.install("verdicts", tests)
    report = host.run(f"verdicts --test-threads 1 {chosen}", timeout=600)
    assert re.search(r"test result: ok\. [1-9]", report)
