"""A stand-in for Proxmox VE: real QEMUs, with the files, taps and calls of its qemu-server 9."""

import contextlib
import os
import signal
import socket
import subprocess
import uuid
from pathlib import Path

from . import initramfs, kernels
from .console import Console
from .guest import Guest, Shape
from .kernels import output
from .network import BRIDGE, links
from .waiting import wait_for

CLUSTER, RUNNING = Path("/etc/pve"), Path("/var/run/qemu-server")
NODE, OTHER_NODE = "pve1", "pve2"
# QEMU runs this for each new tap. $FIREWALL puts a bridge of its own between, and $RATE limits it.
PLUG = f"""#!/bin/sh -e
tap=$1 nic=${{1#tap}}
ip link set $tap up promisc on nomaster
ip link del fwbr$nic 2>/dev/null && ip link del fwln$nic
if [ -n "$FIREWALL" ]; then
    ip link add fwbr$nic up type bridge mcast_snooping 0
    ip link add fwln$nic up master fwbr$nic type veth peer fwpr$nic
    ip link set fwpr$nic up master {BRIDGE}
    ip link set $tap master fwbr$nic
else
    ip link set $tap master {BRIDGE}
fi
tc qdisc del dev $tap ingress 2>/dev/null || true
tc qdisc del dev $tap root 2>/dev/null || true
[ -n "$RATE" ] || exit 0
tc qdisc add dev $tap root handle 1: htb default 1
tc class add dev $tap parent 1: classid 1:1 htb rate $RATE burst 1mb
tc qdisc add dev $tap handle ffff: ingress
"""


class Proxmox(contextlib.ExitStack):
    """The mounts are in the lab's own namespace."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        for folder in CLUSTER, RUNNING:
            if not folder.exists():
                folder.mkdir()
                self.callback(folder.rmdir)
            output("mount", "-t", "tmpfs", "lab", folder)
            self.callback(output, "umount", "--lazy", folder)
        for kind in "qemu-server", "lxc":
            for node in NODE, OTHER_NODE:
                (CLUSTER / "nodes" / node / kind).mkdir(parents=True)
            (CLUSTER / kind).symlink_to(f"nodes/{NODE}/{kind}")
        (RUNNING / "plug").write_text(PLUG)
        (RUNNING / "plug").chmod(0o755)

    def create(self, vmid, name, kernel, **options):
        vm = Vm(self.network, vmid, name, kernel, **options)
        self.callback(vm.stop)
        return vm


class Vm(Guest):
    """It has Proxmox's defaults, so its RAM is private and its only free monitor is Proxmox's."""

    TAP_OPTIONS = f"script={RUNNING}/plug,downscript=no"

    def __init__(self, network, vmid, name, kernel, hardware=None, node=NODE, at_boot=""):
        Console.__init__(self, network)
        hotplug = ("-device", "pcie-root-port,id=spare,chassis=1")
        self.shape = Shape(kernel, 256, False, command_line=f'at_boot="{at_boot}"', more=hotplug)
        self.release, self.hardware = kernels.cached(kernel).release, hardware or str(uuid.uuid4())
        self.vmid, self.tap, self.pid, self.plugging = vmid, f"tap{vmid}i0", None, {}
        self.conf = CLUSTER / f"nodes/{node}/qemu-server/{vmid}.conf"
        self.qmp, self.pid_file = RUNNING / f"{vmid}.qmp", RUNNING / f"{vmid}.pid"
        self.rename(name)

    def rename(self, name):
        own = f"net0: virtio={self.mac},bridge={BRIDGE}\nsmbios1: uuid={self.hardware}\n"
        new = self.conf.with_suffix(".tmp")
        new.write_text(f"#A%20shop\nname: {name}\n{own}\n[before]\nname: snapshot\n{own}")
        new.rename(self.conf)

    def move_to(self, node):
        self.conf = self.conf.rename(CLUSTER / f"nodes/{node}/qemu-server/{self.vmid}.conf")

    def start(self, *flags):
        kernel = kernels.cached(self.shape.kernel)
        our_end, its_end = socket.socketpair()
        self.connect_shell(our_end)
        command = [*self.machine(kernel.image, self.tap), "-initrd", initramfs.build(kernel)]
        command += ["-chardev", f"socket,id=qmp,path={self.qmp},server=on,wait=off"]
        command += ["-mon", "chardev=qmp,mode=control", "-pidfile", self.pid_file, "-daemonize"]
        command += ["-smbios", f"type=1,uuid={self.hardware}", *self.shape.more, *flags]
        command += ["-chardev", f"socket,id=shell,fd={its_end.fileno()}"]
        command += ["-serial", f"file:{self.folder}/console", "-serial", "chardev:shell"]
        with its_end:
            options = {"pass_fds": [its_end.fileno()], "env": os.environ | self.plugging}
            subprocess.run(command, stdin=subprocess.DEVNULL, check=True, **options)
        self.pid = int(self.pid_file.read_text())
        return self

    def stop(self):
        if self.pid:
            os.kill(self.pid, signal.SIGTERM)
            wait_for(lambda: not Path(f"/proc/{self.pid}").exists(), "QEMU to end")
            self.close_shell()
        for link in links():
            if link.startswith((f"fwbr{self.vmid}i", f"fwln{self.vmid}i")):
                output("ip", "link", "del", link)
        self.pid = None

    def replug(self, **plugging):
        self.plugging = plugging
        subprocess.run([RUNNING / "plug", self.tap], env=os.environ | plugging, check=True)

    def add_nic(self, mac):
        """The file tells of it only afterwards."""
        tap = {"ifname": f"tap{self.vmid}i1", "script": f"{RUNNING}/plug", "downscript": "no"}
        self.monitor("netdev_add", type="tap", id="net1", **tap)
        nic = {"netdev": "net1", "mac": mac, "bus": "spare", "romfile": ""}
        self.monitor("device_add", driver="virtio-net-pci", id="net1", **nic)

    def connect_monitor(self):
        """Proxmox gives up after five seconds."""
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(5)
        connection.connect(str(self.qmp))
        return connection
