"""Debian 12's Xen and its tools: downloaded and unpacked once, never installed."""

import functools
import gzip
import lzma
import shutil
import subprocess
import sys
from pathlib import Path

from . import initramfs, kernels
from .kernels import output
from .paths import CACHE, HELPER, LOOKUPS, PATCHED_XEN, REPO, SCRATCH, XFILTER

ROOT = CACHE / "xen"
TOOLS = "usr/lib/xen-4.17"
PACKAGES = """xen-hypervisor-4.17-amd64 xen-utils-4.17 xen-utils-common xenstore-utils
    libxenmisc4.17 libxenstore4 libxencall1 libxenforeignmemory1 libxenevtchn1 libxengnttab1
    libxentoolcore1 libxentoollog1 libxendevicemodel1 libxenhypfs1 libyajl2 libnl-3-200
    libnl-route-3-200 liblzo2-2"""
# Only an HVM guest needs these. The rest of what QEMU links is in the machine's own QEMU.
DEVICE_MODEL = "qemu-system-xen libspice-server1 libusb-1.0-0 seabios ipxe-qemu"
DOM0_MODULES = """virtio_pci virtio_net xen-privcmd xenfs xen-evtchn xen-gntdev xen-netback bridge
    tun sch_ingress cls_bpf"""
LZ4_LEGACY_MAGIC = b"\x02\x21\x4c\x18"


def fetch():
    """The cloud kernels cannot be dom0, so that runs the generic one."""
    kernels.fetch("dom0")
    if ROOT.exists():
        return
    print("Downloading Debian's Xen", file=sys.stderr)
    with kernels.staging(ROOT) as folder:
        for deb in kernels.Archive("bookworm", folder).download(
            f"{PACKAGES} {DEVICE_MODEL}".split()
        ):
            output("dpkg", "-x", deb, folder / "root")


def hypervisor(patched):
    packed = PATCHED_XEN if patched else next((ROOT / "boot").glob("xen-*.gz"))
    path = SCRATCH / f"xen-{patched}"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    return path


@functools.cache
def vmlinux(kernel):
    """Unpacking a kernel takes long under emulation, so it is done here."""
    image = kernel.image.read_bytes()
    setup_bytes = 512 * (image[0x1F1] + 1)
    start, size = (int.from_bytes(image[at : at + 4], "little") for at in (0x248, 0x24C))
    # The last four bytes are the unpacked size.
    payload = image[setup_bytes + start :][: size - 4]
    if payload.startswith(b"\xfd7zXZ"):
        elf = lzma.decompress(payload)
    else:
        tool = "lz4" if payload.startswith(LZ4_LEGACY_MAGIC) else "zstd"
        elf = subprocess.run([tool, "-d"], input=payload, capture_output=True, check=True).stdout
    path = SCRATCH / f"vmlinux-{kernel.release}"
    path.write_bytes(elf)
    return path


def add_tool(root, source, destination):
    libraries = [ROOT / "usr/lib/x86_64-linux-gnu", ROOT / "lib/x86_64-linux-gnu"]
    initramfs.add(root, source, destination)
    initramfs.add_libraries(root, source, libraries)


def add_hypercall_client(root):
    sources = [REPO / "tests/xen/hypercall.c", REPO / "inspector/src/paging.c"]
    initramfs.compile_program(root / "opt/hypercall", *sources, f"-I{REPO}/inspector/include")


def add_device_model(root):
    program = "usr/libexec/xen-qemu-system-i386"
    add_tool(root, ROOT / program, program)
    initramfs.add(root, ROOT / TOOLS / "boot/hvmloader", f"{TOOLS}/boot/hvmloader")
    for folder in ["usr/share/seabios", "usr/lib/ipxe/qemu"]:
        shutil.copytree(ROOT / folder, root / folder)
    for name in ["kvmvapic.bin", "linuxboot.bin", "linuxboot_dma.bin", "keymaps/en-us"]:
        initramfs.add(root, Path("/usr/share/qemu") / name)


@functools.cache
def dom0_initramfs(guest_kernel, libvmi=None):
    root = SCRATCH / "dom0"
    for name in ["xl", "xenstored", "xen-init-dom0", "xenconsoled", "libxl-save-helper"]:
        add_tool(root, ROOT / TOOLS / "bin" / name, f"{TOOLS}/bin/{name}")
    for name in ["xenstore-read", "xenstore-write"]:
        add_tool(root, ROOT / "usr/bin" / name, f"opt/{name}")
    add_device_model(root)
    shutil.copytree(ROOT / "etc/xen/scripts", root / "etc/xen/scripts")
    hook = root / "etc/xen/scripts/vif-post.d/xfilter.hook"
    initramfs.add(root, REPO / "dom0-agent/packaging/xen-hook", hook.relative_to(root))
    hook.chmod(0o755)
    for program in [XFILTER, HELPER, LOOKUPS, Path("/bin/bash")]:
        initramfs.add_program(root, program.name, program)
        output("strip", root / "opt" / program.name)
    if libvmi:
        add_tool(root, libvmi, f"lib/{libvmi.name}")
        # It opens the name that only libxen-dev has.
        (root / "lib/libxenstore.so").symlink_to("libxenstore.so.4")
    initramfs.add(root, REPO / "tests/guest/dom0", "opt/dom0")
    add_hypercall_client(root)

    initramfs.add(root, vmlinux(guest_kernel), "guest/vmlinux")
    initramfs.add(root, guest_kernel.image, "guest/vmlinuz")
    add_hypercall_client(SCRATCH / "domu")
    (root / "guest/initrd").write_bytes(
        initramfs.programs()
        + initramfs.archive(SCRATCH / "domu")
        + initramfs.modules(guest_kernel, ["xen-netfront", "xen-privcmd", *initramfs.MODULES])
    )
    path = SCRATCH / f"dom0-{guest_kernel.release}.cpio"
    modules = initramfs.modules(kernels.cached("dom0"), DOM0_MODULES.split())
    path.write_bytes(initramfs.programs() + initramfs.archive(root) + modules)
    return path
