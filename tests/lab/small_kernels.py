"""Small kernels from Debian's source, each with an option that other distributions choose."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from .kernels import Archive, Kernel, output, staging
from .paths import CACHE

BUILT_IN = """
64BIT SMP EXPERT CC_OPTIMIZE_FOR_SIZE PRINTK BUG MULTIUSER FUTEX EPOLL SIGNALFD TIMERFD EVENTFD
SHMEM IO_URING POSIX_TIMERS FILE_LOCKING HIGH_RES_TIMERS NO_HZ_IDLE BLK_DEV_INITRD BINFMT_ELF
BINFMT_SCRIPT PROC_FS PROC_SYSCTL SYSFS TMPFS DEVTMPFS TTY UNIX98_PTYS SERIAL_8250
SERIAL_8250_CONSOLE ACPI PCI PCI_MSI RELOCATABLE RANDOMIZE_BASE UNWINDER_GUESS KERNEL_GZIP SLUB
MODULES MODULE_UNLOAD KALLSYMS DEBUG_KERNEL DEBUG_INFO_DWARF5 CGROUPS CGROUP_SCHED FAIR_GROUP_SCHED
CGROUP_NET_CLASSID NAMESPACES USER_NS PID_NS NET_NS NET UNIX INET NETDEVICES NET_CORE VIRTIO_MENU
NETFILTER NETFILTER_ADVANCED NF_TABLES_INET
"""
MODULES = "VIRTIO_PCI VIRTIO_NET VETH VXLAN NF_CONNTRACK NF_NAT NF_TABLES NFT_NAT NFT_MASQ"
BTF = {"BPF_SYSCALL": "y", "DEBUG_INFO_BTF": "y", "DEBUG_INFO_BTF_MODULES": "y"}
MODULAR = BTF | {"PACKET": "m", "IPV6": "m"}
NO_BTF = dict.fromkeys(["PACKET", "IPV6", "MPTCP", "MPTCP_IPV6", "VIRTIO_PCI"], "y")
OPTIONS = {
    "modular": MODULAR | {"KALLSYMS_ALL": "y"},
    "exports": MODULAR,
    "no-btf": NO_BTF | {"KALLSYMS_ALL": "y"},
    "bare": NO_BTF,
}


def configure(source, name):
    wanted = dict.fromkeys(BUILT_IN.split(), "y") | dict.fromkeys(MODULES.split(), "m")
    wanted |= OPTIONS[name] | {"LOCALVERSION": f'"-{name}"'}
    lines = [f"CONFIG_{option}={value}" for option, value in wanted.items()]
    (source / "wanted").write_text("\n".join([*lines, ""]))
    output("make", "KCONFIG_ALLCONFIG=wanted", "allnoconfig", cwd=source)
    missing = set(lines) - set((source / ".config").read_text().splitlines())
    assert not missing, f"the kernel's configuration has refused {missing}"


def build(source, name):
    print(f"Building the small kernel {name}, which takes minutes", file=sys.stderr)
    configure(source, name)
    output("make", f"-j{os.cpu_count()}", "bzImage", "modules", cwd=source)
    with staging(CACHE / "kernels" / name) as folder:
        root = folder / "root"
        places = [f"INSTALL_MOD_PATH={root}", "INSTALL_MOD_STRIP=1"]
        output("make", *places, "modules_install", cwd=source)
        for link in "build", "source":
            (root / "lib/modules" / Kernel(root).release / link).unlink()
        shutil.copy(source / "arch/x86/boot/bzImage", root / "vmlinuz")
        shutil.copy(source / "System.map", root)
        if "DEBUG_INFO_BTF" not in OPTIONS[name]:
            output("pahole", "--btf_encode_detached", root / "btf", source / "vmlinux")


def fetch(names):
    missing = [it for it in OPTIONS if it in names and not (CACHE / "kernels" / it).exists()]
    if not missing:
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix=".partial-") as temporary:
        folder = Path(temporary)
        (deb,) = Archive("bookworm", folder).download(["linux-source-6.1"])
        output("dpkg", "-x", deb, folder)
        output("tar", "-xf", "usr/src/linux-source-6.1.tar.xz", cwd=folder)
        for name in missing:
            build(folder / "linux-source-6.1", name)
