"""Debian's fail2ban, unpacked: its filters, its sample logs and its programs."""

import sys

from .paths import UNPACKED

ROOT = UNPACKED / "fail2ban"
FILTERS = ROOT / "etc/fail2ban/filter.d"
MODULES = ROOT / "usr/lib/python3/dist-packages"
SAMPLES = MODULES / "fail2ban/tests/files/logs"


def command(program, *arguments):
    python = ["env", f"PYTHONPATH={MODULES}", sys.executable, "-B"]
    return [*python, str(ROOT / "usr/bin" / program), *map(str, arguments)]
