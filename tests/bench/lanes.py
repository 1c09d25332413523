"""A guest with a NIC for each treatment, so that the treatments can take turns within a second."""

import contextlib
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.paths import HELPER
from lab.waiting import wait_for

from . import costs


@dataclass(frozen=True)
class Treatment:
    name: str
    is_protected: bool = True
    has_rules: bool = False
    flags: tuple = ()
    policy: str = ""
    uses_helper: bool = False


UNFILTERED = Treatment("unfiltered", is_protected=False)
# What it loses against the first shows what the method cannot resolve.
CONTROL = Treatment("unfiltered, on another NIC", is_protected=False)
DETECTING = Treatment("no rules")


class Lane:
    """A NIC, the one host that is reached through it, and an agent of its own."""

    def __init__(self, network, treatment):
        self.treatment, self.number = treatment, network.add_host()
        self.address, self.peer = f"192.0.2.{self.number}", f"198.51.100.{self.number}"
        self.tap = network.add_tap(self.number)
        self.qmp = Path(tempfile.mkdtemp(prefix="lane-")) / "qmp"
        self.agent = self.helper = None

    def qemu_arguments(self):
        mac = f"52:54:00:00:00:{self.number:02x}"
        return (
            *("-netdev", f"tap,id={self.tap},ifname={self.tap},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev={self.tap},romfile=,mac={mac}"),
            *("-qmp", f"unix:{self.qmp},server=on,wait=off"),
        )

    def set_up(self, guest, device):
        self.guest, self.device = guest, device
        guest.run(f"ip link set {device} up; ip address add {self.address}/32 dev {device}")
        self.lead_to(self.peer)

    def lead_to(self, host):
        way = f"via 192.0.2.1 dev {self.device} onlink src {self.address}"
        self.guest.run(f"ip route replace {host} {way}")

    def protect(self):
        treatment, self.agent = self.treatment, Agent()
        backend = 'backend = "helper"' * treatment.uses_helper
        self.agent.config.write_text(f"[policy]\n{backend}\n{treatment.policy}")
        self.agent.start(*treatment.flags)
        if treatment.uses_helper:
            command = [HELPER, self.agent.run_dir / "helper.sock"]
            self.helper = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        assert self.agent.protect(self)["kernel"]
        wait_for(lambda: not self.agent.vm()["inspector_note"], "the helper")

    def set_rules(self, rules):
        if self.treatment.has_rules:
            self.agent.replace_rules(rules)

    def cpu_seconds(self):
        """Of all that xFilter runs for this lane."""
        if not self.agent:
            return 0
        helper = self.helper and Path(f"/proc/{self.helper.pid}/schedstat").read_text().split()[0]
        return costs.cpu_seconds(self.agent) + int(helper or 0) / 1e9

    def close(self):
        if self.agent:
            counters = self.agent.counters()
            assert counters["packets"], f"{self.treatment.name}: nothing took this lane"
            lost = {name: counters[name] for name in ("dropped", "shed", "unattended")}
            assert not any(lost.values()), f"{self.treatment.name}: {lost}"
            assert not self.agent.events("helper-lost") + self.agent.events("rule-generated")
            self.agent.close()
        if self.helper:
            self.helper.kill()
            self.helper.wait()


@contextlib.contextmanager
def guest_with_lanes(network, treatments):
    """Gives the guest, and the lanes by treatment."""
    lanes = {treatment: Lane(network, treatment) for treatment in treatments}
    nics = sum((lane.qemu_arguments() for lane in lanes.values()), ())
    guest = Guest(network, Shape("6.1", memory_mib=1024, more=nics)).await_shell()
    guest.run("sysctl -qw net.ipv4.conf.all.arp_ignore=1")
    for index, lane in enumerate(lanes.values(), 1):
        lane.set_up(guest, f"eth{index}")
        if lane.treatment.is_protected:
            lane.protect()
    with costs.timing_programs():
        yield guest, lanes
    for lane in lanes.values():
        lane.close()
    guest.stop()
