"""A libvirtd of the lab's own, with the real hook, and its domains."""

import contextlib
import grp
import pwd
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path
from xml.sax.saxutils import escape

from . import initramfs, kernels
from .console import Console
from .guest import HAS_KVM
from .kernels import output
from .network import BRIDGE
from .paths import REPO, XFILTER
from .waiting import wait_for

URI = "qemu+unix:///system?socket=/run/lab/libvirt-sock"
HOOKS = Path("/etc/libvirt/hooks/qemu.d")
PRIVATE = ["/run", "/etc/libvirt", "/var/lib/libvirt", "/var/log/libvirt", "/var/cache/libvirt"]
DAEMON_SETTINGS = 'unix_sock_dir = "/run/lab"\nauth_unix_rw = "none"\nauth_unix_ro = "none"\n'
QEMU_SETTINGS = """
user = "root"
group = "root"
security_driver = "none"
stdio_handler = "file"
cgroup_controllers = []
namespaces = []
dynamic_ownership = 0
"""


class Libvirt:
    def __init__(self):
        """The mounts are in the lab's own namespace."""
        self.folder = Path(tempfile.mkdtemp(prefix="libvirt-"))
        self.domains = []
        for folder in PRIVATE:
            Path(folder).mkdir(exist_ok=True)
            output("mount", "-t", "tmpfs", "lab", folder)
        self._add_user()
        Path("/etc/libvirt/libvirtd.conf").write_text(DAEMON_SETTINGS)
        Path("/etc/libvirt/qemu.conf").write_text(QEMU_SETTINGS)
        Path("/run/lab").mkdir()
        HOOKS.mkdir(parents=True)
        hook = (REPO / "dom0-agent/packaging/libvirt-hook").read_text()
        self.write_script(HOOKS / "xfilter", hook.replace("@BINDIR@", str(self.folder)))
        # It runs after xFilter's, and still before QEMU does.
        witness = (
            f'#!/bin/sh\n[ "$2" != start ] || find /run/pins/ >{self.folder}/at-start; exit 0\n'
        )
        self.write_script(HOOKS / "zz-witness", witness)
        self.start()

    def _add_user(self):
        """Debian's libvirtd looks this user up before it reads its settings."""
        for name, line, known in [
            ("passwd", "libvirt-qemu:x:64055:64055::/:/bin/false\n", pwd.getpwall()),
            ("group", "libvirt-qemu:x:64055:\n", grp.getgrall()),
        ]:
            if all(entry[0] != "libvirt-qemu" for entry in known):
                (self.folder / name).write_text(Path("/etc", name).read_text() + line)
                output("mount", "--bind", self.folder / name, f"/etc/{name}")

    @staticmethod
    def write_script(path, text):
        path.write_text(text)
        path.chmod(0o755)

    @classmethod
    def write_wrapper(cls, folder, agent):
        """libvirt gives a hook no environment of ours, so a wrapper does."""
        wrapper = f'#!/bin/sh\nXFILTER_RUN_DIR={agent.run_dir} exec {XFILTER} "$@"\n'
        cls.write_script(folder / "xfilter", wrapper)

    def serve(self, agent):
        self.write_wrapper(self.folder, agent)
        Path("/run/pins").unlink(missing_ok=True)
        Path("/run/pins").symlink_to(agent.run_dir / "bpf")
        agent.configure(self.settings())

    def settings(self, more=""):
        return f'[libvirt]\nuri = "{URI}"\n{more}'

    def attachments_before_qemu(self):
        """How many ports were filtered when the latest QEMU was about to be started."""
        return (self.folder / "at-start").read_text().count("/ingress")

    def start(self, *container):
        """`container` is a command that runs the daemon."""
        with (self.folder / "log").open("a") as log:
            command = [*container, "libvirtd"]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)

        def answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return subprocess.run(["virsh", "-c", URI, "list"], capture_output=True).returncode == 0

        wait_for(answers, "libvirtd to start", 60)

    def stop(self):
        self.process.terminate()
        self.process.wait(timeout=60)

    @contextlib.contextmanager
    def in_container(self):
        """As Kolla runs it: with the host's network, pids and /run, and its own /etc/libvirt."""
        own = tempfile.mkdtemp(prefix="container-")
        script = f'cp /etc/libvirt/*.conf {own} && mount --bind {own} /etc/libvirt && exec "$0"'
        self.stop()
        self.start("unshare", "--mount", "sh", "-c", script)
        try:
            yield
        finally:
            self.remove_domains()
            self.stop()
            self.start()

    def virsh(self, *arguments):
        return output("timeout", "120", "virsh", "-q", "-c", URI, *arguments).strip()

    def define(self, network, name, kernel, **options):
        self.domains.append(Domain(self, network, name, kernel, **options))
        return self.domains[-1]

    def remove_domains(self):
        if self.process.poll() is not None:
            self.start()
        self.domains.clear()
        for domain in self.virsh("list", "--uuid").split():
            self.virsh("destroy", domain)
        for domain in self.virsh("list", "--all", "--uuid").split():
            self.virsh("undefine", "--managed-save", domain)


class Neighbour:
    """A second libvirtd on the same bridge, which takes itself for another host's."""

    URI = URI.replace("/run/lab/", "/run/lab/neighbour/")

    def __init__(self, first):
        self.folder = Path(tempfile.mkdtemp(prefix="neighbour-"))
        settings = DAEMON_SETTINGS.replace("/run/lab", "/run/lab/neighbour")
        (self.folder / "libvirtd.conf").write_text(f'{settings}host_uuid = "{uuid.uuid4()}"\n')
        (self.folder / "qemu.conf").write_text(QEMU_SETTINGS)
        (self.folder / "hooks/qemu.d").mkdir(parents=True)
        hook = (HOOKS / "xfilter").read_text().replace(str(first.folder), str(self.folder))
        Libvirt.write_script(self.folder / "hooks/qemu.d/xfilter", hook)
        Path("/run/lab/neighbour").mkdir(exist_ok=True)
        script = f"""hostname neighbour; mount --bind {self.folder} /etc/libvirt
            for folder in /run/libvirt {" ".join(PRIVATE[2:])}; do mount -t tmpfs lab $folder; done
            exec libvirtd --pid-file {self.folder}/pid 2>{self.folder}/log"""
        self.process = subprocess.Popen(["unshare", "--mount", "--uts", "sh", "-ec", script])
        wait_for(lambda: self._virsh("list").returncode == 0, "the second libvirtd to start", 60)

    def _virsh(self, *arguments):
        return subprocess.run(["virsh", "-c", self.URI, *arguments], capture_output=True, text=True)

    def serve(self, agent):
        Libvirt.write_wrapper(self.folder, agent)
        agent.configure(f'[libvirt]\nuri = "{self.URI}"')

    def stop(self):
        for domain in self._virsh("list", "--uuid").stdout.split():
            self._virsh("destroy", domain)
        self.process.terminate()
        self.process.wait(timeout=60)


def interface(mac, more=""):
    return f"""<interface type='bridge'><source bridge='{BRIDGE}'/><mac address='{mac}'/>
        <model type='virtio'/><driver name='qemu'/><rom enabled='no'/>{more}</interface>"""


def macvtap(mac, lower):
    return f"""<interface type='direct'><source dev='{lower}' mode='bridge'/><mac address='{mac}'/>
        <model type='virtio'/><driver name='qemu'/><rom enabled='no'/></interface>"""


class Domain(Console):
    """It has libvirt's defaults, so its RAM is private."""

    def __init__(
        self, libvirt, network, name, kernel, at_boot="", metadata="", devices="", lower=""
    ):
        super().__init__(network)
        self.libvirt, self.name, self.uuid = libvirt, name, str(uuid.uuid4())
        kernel = kernels.cached(kernel)
        self.release = kernel.release
        self._listener = socket.create_server(str(self.folder / "shell"), family=socket.AF_UNIX)
        self._listener.settimeout(60)
        (self.folder / "xml").write_text(f"""
            <domain type='{"kvm" if HAS_KVM else "qemu"}'>
              <name>{escape(name)}</name><uuid>{self.uuid}</uuid><metadata>{metadata}</metadata>
              <memory unit='MiB'>256</memory>
              <os>
                <type arch='x86_64' machine='pc'>hvm</type>
                <kernel>{kernel.image}</kernel><initrd>{initramfs.build(kernel)}</initrd>
                <cmdline>{self.kernel_arguments} at_boot="{at_boot}"</cmdline>
              </os>
              <features><acpi/></features>
              <devices>
                {macvtap(self.mac, lower) if lower else interface(self.mac)}{devices}
                <serial type='file'><source path='{self.folder}/console'/></serial>
                <serial type='unix'><source mode='connect' path='{self.folder}/shell'/></serial>
                <controller type='usb' model='none'/><memballoon model='none'/>
              </devices>
            </domain>""")
        libvirt.virsh("define", self.folder / "xml")

    def set_hardware_uuid(self, hardware):
        """As <hwuuid> does from libvirt 11.7 on, it gives QEMU another -uuid."""
        wrapper = self.folder / "qemu"
        script = f"""#!/bin/bash
            exec qemu-system-x86_64 "${{@/#{self.uuid}/{hardware}}}"
        """
        Libvirt.write_script(wrapper, script)
        xml = self.folder / "xml"
        emulator = f"<devices><emulator>{wrapper}</emulator>"
        xml.write_text(xml.read_text().replace("<devices>", emulator))
        self.libvirt.virsh("define", xml)

    def virsh(self, command, *arguments):
        return self.libvirt.virsh(command, self.uuid, *arguments)

    def start(self, *flags):
        """This restores it, if it was saved."""
        self.virsh("start", *flags)
        self.connect_shell(self._listener.accept()[0])
        return self

    def migrate(self, neighbour):
        self.virsh("migrate", "--live", neighbour.URI, "tcp://127.0.0.1")
        self.close_shell()
        self.connect_shell(self._listener.accept()[0])

    def plug(self, command, xml):
        (self.folder / "device").write_text(xml)
        self.virsh(command, self.folder / "device", "--live")
