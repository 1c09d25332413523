"""A guest's whole file system: busybox, real nmap and nc, and the programs of tests/guest."""

import functools
import lzma
import os
import re
import shutil
import subprocess
from pathlib import Path

from .kernels import output
from .paths import REPO, SCRATCH

PROGRAMS = {"nmap": "nmap", "nc": "nc.openbsd"}
NMAP_DATA = ["nmap-services", "nmap-protocols", "nmap-service-probes"]
# nmap takes whichever BLAS the machine prefers, and OpenBLAS would fill a small guest.
SMALL_BLAS = Path("/usr/lib/x86_64-linux-gnu/blas")
MODULES = ["virtio_pci", "virtio_net", "virtio_blk", "ipv6", "af_packet"]


def add(root, source, destination=None):
    destination = root / str(destination or source).lstrip("/")
    destination.parent.mkdir(parents=True, exist_ok=True)
    # With its date, so that unpacking in a running guest leaves the libraries in use alone.
    shutil.copy2(source, destination)


def add_program(root, name, program):
    path = shutil.which(program)
    if not path:
        raise RuntimeError(f"{program} is not installed; run make lab")
    add(root, path, f"opt/{name}")
    add_libraries(root, path, [SMALL_BLAS])


def add_libraries(root, program, folders=()):
    """Those from `folders`, which are not installed here, go to /lib."""
    search = ":".join(map(str, [*folders, os.environ.get("LD_LIBRARY_PATH", "/lib")]))
    environment = os.environ | {"LD_LIBRARY_PATH": search}
    listed = subprocess.run(["ldd", program], capture_output=True, text=True, env=environment)
    for library in map(Path, re.findall(r"(/\S+) \(0x", listed.stdout)):
        add(root, library, f"lib/{library.name}" if library.parent in folders else None)


def compile_program(destination, *arguments):
    destination.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-static", "-pthread"]
    output("cc", *flags, "-o", destination, *arguments)


def archive(root):
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    command = ["cpio", "--create", "--format=newc", "--quiet"]
    done = subprocess.run(command, input=names.encode(), cwd=root, capture_output=True, check=True)
    shutil.rmtree(root)
    return done.stdout


@functools.cache
def programs():
    root = SCRATCH / "programs"
    for name, program in {**PROGRAMS, "busybox": "busybox"}.items():
        add_program(root, name, program)
    for name in NMAP_DATA:
        add(root, Path("/usr/share/nmap") / name)
    add(root, REPO / "tests/guest/init", "init")
    for source in sorted((REPO / "tests/guest").glob("*.c")):
        compile_program(root / "opt" / source.stem, source)
    return archive(root)


def modules(kernel, names):
    """An archive of these modules and those they need, named in loading order."""
    root = SCRATCH / "modules"
    (root / "modules").mkdir(parents=True)
    for order, module in enumerate(kernel.modules(names)):
        content = module.read_bytes()
        content = lzma.decompress(content) if module.suffix == ".xz" else content
        (root / f"modules/{order:02}-{module.name.split('.')[0]}.ko").write_bytes(content)
    return archive(root)


def program(name, path):
    root = SCRATCH / "program"
    add_program(root, name, path)
    return archive(root)


@functools.cache
def build(kernel, *more_modules):
    """The kernel unpacks several archives in a row, so its modules are simply appended."""
    path = SCRATCH / f"{'+'.join([kernel.release, *more_modules])}.cpio"
    usual = filter(kernel.has_module, MODULES)
    path.write_bytes(programs() + modules(kernel, [*usual, *more_modules]))
    return path
