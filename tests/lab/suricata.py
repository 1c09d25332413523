"""Debian 13's Suricata, unpacked with all its libraries, as Debian 12 has none."""

import sys

from . import kernels
from .paths import CACHE

ROOT = CACHE / "suricata"
LIBRARIES = ROOT / "usr/lib/x86_64-linux-gnu"
COMMAND = f"{LIBRARIES}/ld-linux-x86-64.so.2 --library-path {LIBRARIES} {ROOT}/usr/bin/suricata"


def fetch():
    if ROOT.exists():
        return
    print("Downloading Debian's Suricata for the lab", file=sys.stderr)
    with kernels.staging(ROOT) as folder:
        kernels.Archive("trixie", folder).unpack(["suricata"])
