"""Runs a command in the lab: `python3 -m lab KERNELS COMMAND...`, as root.

KERNELS are separated by commas, and are Debian's or those of `small_kernels`.
With "+debug" one gets its debug vmlinux too, with "+debian" a
Debian system that acts as a host, with "+tenant" one that runs a shop, with "+xen" a Xen to run on,
with "+kvm" the kernel of a KVM host, and with "+incus", "+suricata" or "+strongswan" that program.
The command gets network, mount and pid namespaces of its own. It has no route out, and however it
ends, the kernel then removes every process, device, mount and scratch file that it made.
"""

import os
import subprocess
import sys

from . import debian, incus, kernels, kvm, small_kernels, strongswan, suricata, xen_tools
from .paths import CACHE, SCRATCH

# The shell stays as pid 1 to reap orphans, as libvirt waits for its QEMUs to vanish.
ENTER = 'mount -t tmpfs lab "$0" && mount -t sysfs lab /sys && ip link set lo up && "$@"; exit'
EXTRAS = {
    "debug": kernels.fetch_debug,
    "debian": debian.HOST.fetch,
    "tenant": debian.TENANT.fetch,
    "kvm": lambda _: kernels.fetch(kvm.HOST_KERNEL),
    "incus": lambda _: incus.fetch(),
    "xen": lambda _: xen_tools.fetch(),
    "strongswan": lambda _: strongswan.fetch(),
    "suricata": lambda _: suricata.fetch(),
}


def main(names, *command):
    if os.geteuid() != 0:
        sys.exit("The lab makes namespaces and loads BPF programs; run it as root.")
    wanted = [name.split("+") for name in names.split(",")]
    small_kernels.fetch([name for name, *_ in wanted])
    for name, *extras in wanted:
        kernels.fetch(name)
        for extra in extras:
            EXTRAS[extra](name)
    names = ",".join(name for name, *_ in wanted)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    contain = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--mount", "--pid"]
    contain += ["--kill-child", "--mount-proc", "sh", "-c", ENTER, SCRATCH]
    environment = {"XFILTER_LAB_KERNELS": names, "XFILTER_LAB_CACHE": CACHE, "TMPDIR": SCRATCH}
    try:
        return subprocess.run([*contain, *command], env=os.environ | environment).returncode
    except KeyboardInterrupt:
        return 130


sys.exit(main(*sys.argv[1:]))
