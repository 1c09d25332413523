"""A real guest moves between two QEMUs, each under its own agent."""

import hashlib
import threading
import uuid
from pathlib import Path

import pytest
from lab.agent import Agent
from lab.guest import Shape
from lab.libvirt import Neighbour
from lab.network import HOST
from lab.scans import connections, nmap, scan_until_blocked
from lab.services import serving
from lab.waiting import wait_for

UPLOAD_PORT, ECHO_PORT = 8081, 7000
SLOW, FAST = 1 << 20, 1 << 30


class Scene:
    """A blocked scanner, a transfer by its user, a blocked user, and an owner's session."""

    def __init__(self, agent, guest):
        self.guest, self.network = guest, guest.network
        agent.add_rule("deny vm web uid 666")
        agent.add_rule("deny vm web uid 700 initiated")
        agent.add_rule("limit 2 flows/h vm web uid 701")
        guest.spawn(f"busybox nc -l -p {ECHO_PORT} -e cat", 700)
        self.session = self.network.connect(guest, ECHO_PORT, timeout=120)
        command = nmap("-sT --min-rate 100 --max-retries 0", HOST, "10000-65535").replace(
            "90s", "900s"
        )
        self.scanner, self.rule = scan_until_blocked(agent, guest, command, 501)
        assert self.rule["pid"] == self.scanner.pid
        # Nothing but its sender tells this stream from any other.
        guest.spawn("stream udp 198.51.100.2 9 1 1000000 10", 666)
        self.network.forget()
        upload = "i=0; until [ -e /tmp/enough ]; do seq $i $((i += 500)); usleep 50000; done"
        self.transfer = guest.spawn(
            f"sh -c '({upload}) | tee /tmp/sent | busybox nc {HOST} {UPLOAD_PORT}'", 501
        )
        self.assert_session_works()

    def assert_session_works(self):
        self.session.sendall(b"still there?\n")
        assert self.session.makefile().readline() == "still there?\n"

    def assert_nothing_got_out(self):
        assert self.network.probed() == {(HOST, UPLOAD_PORT)}

    def assert_all_is_as_before(self, target, upload):
        self.assert_session_works()

        def blocked():
            hits = {rule["uid"]: rule["hits"] for rule in target.rules()}
            return hits[501], hits[666]

        before = blocked()
        wait_for(
            lambda: all(now > was + 20 for now, was in zip(blocked(), before, strict=True)), "hits"
        )
        assert target.counters()["probe_verdicts"] > 0
        assert self.scanner.is_running() and self.transfer.is_running()
        assert connections(self.guest, 501, 5) == {"opened": 5, "refused": 0, "lost": 0}
        assert connections(self.guest, 700, 1)["opened"] == 0
        assert connections(self.guest, 701, 3)["opened"] == 2
        self.guest.run("touch /tmp/enough")
        assert upload.ended.wait(60)
        assert upload.digest.hexdigest() == self.guest.run("sha256sum </tmp/sent").split()[0]
        self.assert_nothing_got_out()
        assert len(target.rules()) == 4 and target.events("attack-confirmed") == []
        # Blocked packets queue up while the guest cannot be read, and a busy host then sheds some.
        alerts = [it for it in target.events() if it["alert"] and it["kind"] != "overloaded"]
        assert alerts == []


@pytest.fixture
def upload(network):
    def receive(connection):
        while data := connection.read(1 << 16):
            server.digest.update(data)
        server.ended.set()

    with serving(network, UPLOAD_PORT, receive) as server:
        server.digest, server.ended = hashlib.sha256(), threading.Event()
        yield server


@pytest.fixture
def pair(own_guest, kernel):
    """A guest, and a QEMU that waits for it."""
    guest = own_guest(Shape(kernel, memory_mib=256, more=("-uuid", str(uuid.uuid4()))))
    destination = guest.await_shell().destination()
    yield guest, destination
    destination.stop()


def assert_is_not_read(agent):
    assert "migrating here" in agent.vm()["reason"] and not agent.events("kernel-recognised")
    for command in (["ps"], ["sockets"], ["profile", "verify"]):
        assert "migrating here" in agent.attempt(*command, "web").stderr
    assert "memfd" not in Path(f"/proc/{agent.process.pid}/maps").read_text()


def move(guest, destination, target):
    guest.begin_migration(destination, max_bandwidth=SLOW, downtime_limit=1000)
    guest.await_migration("active")
    assert_is_not_read(target)
    guest.pace_migration(max_bandwidth=FAST)
    guest.await_migration()
    guest.swap_with(destination)


@pytest.mark.matrix
def test_rules_and_settings_follow_a_guest_through_etcd(member, pair, upload):
    (guest, destination), source, target = pair, member("a"), member("b")
    source.protect(guest, "web", "--mode", "enforce")
    target.configure('[policy]\nmode = "observe"')
    # The rules come after the target has taken the VM up, and the mode before.
    wait_for(lambda: "enforce" in target.attempt("vm", "set", "web").stdout, "the mode")
    assert target.protect(destination)["mode"] == "enforce"
    scene = Scene(source, guest)
    assert [vm["runs"] for host in target.hosts().values() for vm in host["vms"]] == [True, False]

    move(guest, destination, target)
    scene.assert_all_is_as_before(target, upload)
    source("vm", "unprotect", "web")
    wait_for(lambda: {rule["fleet"]["host"] for rule in source.rules()} == {"b"}, "the new host")
    assert [it["pid"] for it in target.json("incident", "list", "--fleet")] == [scene.scanner.pid]


@pytest.mark.slow
def test_export_and_import_carry_the_rules_without_etcd(agent, pair, upload):
    (guest, destination), target = pair, Agent().start()
    agent.protect(guest)
    agent.add_rule("deny vm other")
    scene = Scene(agent, guest)
    target("rule", "import", "-", input=agent("rule", "export", "--vm", "web"))
    target.protect(destination)
    move(guest, destination, target)
    scene.assert_all_is_as_before(target, upload)
    target.close()


@pytest.mark.slow
def test_after_a_switch_to_postcopy_nothing_is_read_and_nothing_gets_out(member, pair, upload):
    (guest, destination), source, target = pair, member("a"), member("b")
    source.protect(guest)
    scene = Scene(source, guest)
    target.protect(destination)
    guest.begin_migration(destination, True, max_bandwidth=SLOW, max_postcopy_bandwidth=SLOW)
    guest.await_migration("active")
    guest.monitor("migrate-start-postcopy")
    guest.await_migration("postcopy-active")
    wait_for(lambda: target.counters()["dropped"] > 50, "the guest to send on the target", 120)
    scene.assert_session_works()
    assert_is_not_read(target)
    assert guest.monitor("query-migrate")["status"] == "postcopy-active"
    guest.pace_migration(max_postcopy_bandwidth=FAST)
    guest.await_migration()
    guest.swap_with(destination)
    target.await_event("kernel-recognised")
    scene.assert_all_is_as_before(target, upload)


@pytest.mark.slow
def test_a_domain_that_libvirt_migrates_is_protected_on_arrival(
    member, libvirtd, kernel, network, upload
):
    source, target, neighbour = member("a"), member("b"), Neighbour(libvirtd)
    libvirtd.serve(source)
    neighbour.serve(target)
    domain = libvirtd.define(network, "web", kernel)
    try:
        domain.start().await_shell()
        source("vm", "protect", "web")
        scene = Scene(source, domain)
        assert target.json("vm", "list") == []
        domain.migrate(neighbour)
        assert (target.vm()["mode"], target.vm()["by_pattern"]) == ("enforce", False)
        scene.assert_all_is_as_before(target, upload)
        domain.virsh("undefine")
        wait_for(lambda: source.json("vm", "list") == [], "the source to let go of it")
    finally:
        neighbour.stop()
        libvirtd.remove_domains()
