"""Runs a command in the lab: `python3 -m lab KERNELS COMMAND...`, as root.

KERNELS are separated by commas, and one that ends in "+debug" gets its debug vmlinux too.
The command gets network, mount and pid namespaces of its own. It has no route out, and however it
ends, the kernel then removes every process, device, mount and scratch file that it made.
"""

import os
import subprocess
import sys

from . import kernels
from .paths import CACHE, SCRATCH

ENTER = 'mount -t tmpfs lab "$0" && mount -t sysfs lab /sys && ip link set lo up && exec "$@"'


def main(names, *command):
    if os.geteuid() != 0:
        sys.exit("The lab makes namespaces and loads BPF programs; run it as root.")
    for name in names.split(","):
        kernels.fetch(name.removesuffix("+debug"))
        if name.endswith("+debug"):
            kernels.fetch_debug(name.removesuffix("+debug"))
    names = names.replace("+debug", "")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    contain = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--mount", "--pid"]
    contain += ["--kill-child", "--mount-proc", "sh", "-c", ENTER, SCRATCH]
    environment = {"XFILTER_LAB_KERNELS": names, "XFILTER_LAB_CACHE": CACHE, "TMPDIR": SCRATCH}
    try:
        return subprocess.run([*contain, *command], env=os.environ | environment).returncode
    except KeyboardInterrupt:
        return 130


sys.exit(main(*sys.argv[1:]))
