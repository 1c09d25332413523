"""This machine's Debian release's strongSwan, unpacked, for guests that act as hosts."""

import shutil
import sys

from . import debian, initramfs, kernels
from .kernels import output
from .paths import CACHE, SCRATCH
from .waiting import wait_for

ROOT = CACHE / f"strongswan-{debian.suite()}"
PACKAGES = ["strongswan-charon", "strongswan-libcharon", "strongswan-swanctl", "libstrongswan"]
PACKAGES += ["libstrongswan-standard-plugins"]
SETTINGS = """
charon {
  load = random nonce openssl kdf kernel-netlink socket-default vici
  filelog {
    stderr {
      default = 1
    }
  }
}
swanctl {
  load = openssl
}
"""


def fetch():
    if ROOT.exists():
        return
    print("Downloading Debian's strongSwan for the lab", file=sys.stderr)
    with kernels.staging(ROOT) as folder:
        for deb in kernels.Archive(debian.suite(), folder).download(PACKAGES):
            output("dpkg", "-x", deb, folder / "root")


def start(guest, connections):
    """`connections` is a swanctl.conf."""
    root = SCRATCH / "strongswan"
    shutil.copytree(ROOT / "usr/lib/ipsec", root / "usr/lib/ipsec", symlinks=True)
    initramfs.add(root, ROOT / "usr/sbin/swanctl", "opt/swanctl")
    for program in ["charon", "libstrongswan.so.0", "plugins/libstrongswan-openssl.so"]:
        initramfs.add_libraries(root, root / "usr/lib/ipsec" / program)
    (root / "var/run").mkdir(parents=True)
    (root / "etc/swanctl").mkdir(parents=True)
    (root / "etc/swanctl/swanctl.conf").write_text(connections)
    (root / "etc/strongswan.conf").write_text(SETTINGS)
    guest.pipe("cd /; cpio -id 2>/dev/null; cat >/dev/null", initramfs.archive(root))
    guest.spawn("/usr/lib/ipsec/charon")
    loaded = "successfully loaded 1 connections"
    wait_for(lambda: loaded in guest.run("swanctl --load-all", check=False), "strongSwan")
