"""Debian kernels for guests: downloaded and unpacked once, never installed."""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .paths import CACHE

SUITES = {"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie", "backport": "trixie-backports"}
SUITES["dom0"] = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def output(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Kernel:
    root: Path

    @property
    def image(self):
        return next(path for path in sorted(self.root.rglob("vmlinuz*")) if path.is_file())

    @property
    def release(self):
        return next((self.root / "lib/modules").iterdir()).name

    @property
    def detached_btf(self):
        """That of a kernel that has none of its own."""
        return next(self.root.glob("btf"), None)

    def has_module(self, name):
        """As a file, and not built in."""
        return any(self.root.rglob(f"{name}.ko*"))

    def modules(self, names):
        """The files of these modules and of those they need, in loading order."""
        command = ["modprobe", "-d", self.root, "-S", self.release, "-C", "/dev/null"]
        lines = output(*command, "--show-depends", "-a", *names).splitlines()
        return list(dict.fromkeys(Path(x.split()[1]) for x in lines if x.startswith("insmod")))


def mirror():
    """The Debian mirror that this machine already uses."""
    targets = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    if not targets:
        raise RuntimeError("apt knows no Debian mirror; run apt-get update")
    return targets.split()[0]


class Archive:
    """One Debian suite, reached without touching the machine's own apt state."""

    def __init__(self, suite, folder, *more_suites):
        self.folder = folder
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "status").touch()
        source = f"deb [arch=amd64 signed-by={KEYRING}] {mirror()}"
        sources = (f"{source} {it} main\n" for it in (suite, *more_suites))
        (folder / "sources.list").write_text("".join(sources))
        self.options = [
            f"-oDir::Etc::SourceList={folder}/sources.list",
            f"-oDir::Etc::SourceParts={folder}/none",
            f"-oDir::State::Lists={folder}/lists",
            f"-oDir::State::Status={folder}/status",
            f"-oDir::Cache={folder}",
            "-oAcquire::Languages=none",
            "-oAcquire::Retries=3",
            "-oAPT::Sandbox::User=root",
        ]
        output("apt-get", *self.options, "update", "--error-on=any")

    def kernel_packages(self, package):
        """Newer kernels are split over several packages, so follow the dependencies."""
        depends = output("apt-cache", *self.options, "depends", package)
        names = re.findall(r"Depends: (linux-(?:image|binary|modules|base)-\d\S+)", depends)
        return {*names, *(more for name in names for more in self.kernel_packages(name))}

    def download(self, packages):
        output("apt-get", *self.options, "download", *packages, cwd=self.folder)
        return list(self.folder.glob("*.deb"))

    def unpack(self, packages, *options):
        """Into the folder's `root`, with their dependencies."""
        (self.folder / "archives/partial").mkdir(parents=True)
        options = [*self.options, *options, "--no-install-recommends", "--download-only", "--yes"]
        output("apt-get", *options, "install", *packages)
        for deb in (self.folder / "archives").glob("*.deb"):
            output("dpkg", "-x", deb, self.folder / "root")


@contextlib.contextmanager
def staging(destination):
    """Yields a work folder whose `root` becomes `destination` only if all goes well."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".partial-") as folder:
        yield Path(folder)
        if not destination.exists():
            (Path(folder) / "root").rename(destination)


def cached(name):
    root = CACHE / "kernels" / name
    if not root.exists():
        raise RuntimeError(f"kernel {name} is not in {CACHE}; the lab has no network to fetch it")
    return Kernel(root)


def fetch(name):
    destination = CACHE / "kernels" / name
    if destination.exists():
        return
    print(f"Downloading Debian's {SUITES[name]} kernel for the lab", file=sys.stderr)
    with staging(destination) as folder:
        root = folder / "root"
        archive = Archive(SUITES[name], folder)
        meta_package = "linux-image-amd64" if name == "dom0" else "linux-image-cloud-amd64"
        for deb in archive.download(archive.kernel_packages(meta_package)):
            output("dpkg", "-x", deb, root)
        if (root / "usr/lib").exists():
            shutil.copytree(root / "usr/lib", root / "lib", symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(root / "usr/lib")
        output("depmod", "-b", root, Kernel(root).release)


def debug_vmlinux(name):
    return CACHE / "debug" / f"vmlinux-{cached(name).release}"


def fetch_debug(name):
    """Keeps only the vmlinux, of a package that unpacks to gigabytes."""
    vmlinux, release = debug_vmlinux(name), cached(name).release
    if vmlinux.exists():
        return
    print(f"Downloading the debug package of Linux {release}", file=sys.stderr)
    with staging(vmlinux) as folder:
        (deb,) = Archive(SUITES[name], folder).download([f"linux-image-{release}-dbg"])
        extract = 'dpkg --fsys-tarfile "$0" | tar -xO --occurrence "$1" >root'
        output("sh", "-c", extract, deb, f"./usr/lib/debug/boot/{vmlinux.name}", cwd=folder)
