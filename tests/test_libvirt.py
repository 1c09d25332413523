"""Domains of a real libvirtd, through their whole life."""

import json
import signal
import time

import pytest
from lab.cases import one_quick
from lab.console import Job
from lab.libvirt import HOOKS, interface
from lab.network import BRIDGE, HOST, OPEN_PORT, SILENT_HOST, ip
from lab.scans import assert_only_the_scanner_is_stopped, assert_scan_is_stopped, nmap, opens
from lab.waiting import wait_for

SCAN_AT_BOOT = f"as 501 {nmap('-sT --min-rate 50', HOST)}"
NOVA = """<nova:instance xmlns:nova="http://openstack.org/xmlns/libvirt/nova/1.1">
  <nova:name>shop &#x9b;2J</nova:name>
  <nova:owner><nova:project uuid="0a1b2c">acme</nova:project></nova:owner>
</nova:instance>"""


def await_state(agent, state, name="web"):
    wait_for(lambda: agent.vm(name)["domain"]["state"] == state, f"{name} to be {state}")
    return agent.vm(name)


def await_boot_scan(agent, domain):
    """The scan that the domain starts by itself is stopped. Returns the scanner and its rule."""
    domain.await_shell()
    scanner = Job(domain, int(domain.run("cat /tmp/boot.pid")), "/tmp/boot.log")
    rule = agent.await_rule(lambda rule: rule["hits"])
    assert (rule["vm"], rule["pid"], rule["uid"]) == ("web", scanner.pid, 501), agent.events()
    assert 0 < len(domain.network.probed()) <= 100
    return scanner, rule


def assert_boot_scan_is_stopped(agent, domain):
    scanner, rule = await_boot_scan(agent, domain)
    scanner.stop("KILL")
    agent("rule", "del", rule["id"])
    domain.network.forget()


@pytest.mark.matrix
def test_a_scan_is_stopped_after_every_event_of_a_domains_life(agent, libvirt, network, kernel):
    domain = libvirt.define(network, "web", kernel, at_boot=SCAN_AT_BOOT)
    assert "from when it starts" in agent("vm", "protect", "web")

    domain.start()
    assert libvirt.attachments_before_qemu() == 1
    assert_boot_scan_is_stopped(agent, domain)
    assert (agent.vm()["kernel"], agent.vm()["uuid"]) == (domain.release, domain.uuid)

    domain.virsh("suspend")
    await_state(agent, "paused")
    domain.virsh("resume")
    assert_scan_is_stopped(agent, domain)

    domain.virsh("destroy")
    assert await_state(agent, "stopped")["ports"] == []
    network.forget()
    assert_boot_scan_is_stopped(agent, domain.start())

    domain.send("reboot -f")
    scanner, rule = await_boot_scan(agent, domain)

    # The scanner sends the moment it is restored, and its rule still names it.
    domain.virsh("managedsave")
    await_state(agent, "stopped")
    hits = agent.rules()[0]["hits"]
    network.forget()
    domain.start()
    agent.await_rule(lambda later: later["id"] == rule["id"] and later["hits"] > hits + 20)
    assert network.probed() == set() and opens(domain, 502)
    scanner.stop("KILL")
    agent("rule", "del", rule["id"])
    assert_scan_is_stopped(agent, domain)

    libvirt.stop()
    agent.await_event("libvirt-lost")
    assert_scan_is_stopped(agent, domain)
    libvirt.start()
    agent.await_event("libvirt-back")
    assert_scan_is_stopped(agent, domain)

    # This also shows that events come from the new daemon.
    nic = interface("52:54:00:00:01:01")
    domain.plug("attach-device", nic)
    wait_for(lambda: len(agent.vm()["ports"]) == 2, "the new port", timeout=10)
    wait_for(lambda: "eth1" in domain.run("ls /sys/class/net"), "the guest to see its new NIC")
    domain.run(
        f"ip link set eth0 down; ip link set eth1 up; ip address add {domain.address}/24 dev eth1"
    )
    domain.run("ip route add 198.51.100.0/24 via 192.0.2.1; ping -c 1 192.0.2.1")
    probed = agent.counters()["probed_lookups"]
    assert_scan_is_stopped(agent, domain)
    assert agent.counters()["probed_lookups"] > probed
    domain.plug("detach-device", nic)
    wait_for(lambda: len(agent.vm()["ports"]) == 1, "the port to go")

    alerts = {event["kind"] for event in agent.events() if event["alert"]}
    assert alerts == {"attack-confirmed", "libvirt-lost"}, agent.events()


@pytest.mark.slow
def test_answers_on_another_nic_and_a_restart_without_libvirt(agent, libvirt, network, kernel):
    domain = libvirt.define(network, "web", kernel, devices=interface("52:54:00:00:01:02"))
    domain.start().await_shell()
    vm = agent.json("vm", "protect", domain.virsh("domid"))
    assert (vm["name"], vm["mode"], vm["kernel"]) == ("web", "enforce", domain.release)
    assert [port["problem"] for port in vm["ports"]] == [None, None]

    # It sends through eth0, from an address that only eth1 answers ARP for.
    domain.run("sysctl -qw net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2")
    domain.run("ip link set eth1 up; ip address add 192.0.2.250/32 dev eth1")
    domain.run("ip route add 192.0.2.1 dev eth0")
    domain.run("ip route replace 198.51.100.0/24 via 192.0.2.1 dev eth0 src 192.0.2.250")
    domain.run(f"for n in $(seq 200); do client 198.51.100.$n {OPEN_PORT} 1 0; done", 502)
    assert int(domain.run("cat /sys/class/net/eth1/statistics/rx_packets")) > 200
    assert agent.events("attack-suspected") == []

    # A new agent that cannot reach the guest does as the datapath did without one.
    agent.configure(libvirt.settings('[policy]\non-failure = "closed"'))
    agent.add_rule(f"deny ip {HOST} vm {vm['domain']['number']}")
    agent.add_rule("allow vm web uid 998")
    agent.add_rule(f"deny ip {SILENT_HOST} vm web uid 666")
    domain.spawn(f"stream tcp {HOST} {OPEN_PORT} 1000 20000 5", 998)
    network.await_traffic()
    libvirt.stop()
    agent.restart()
    assert len(agent.vm()["ports"]) == 2
    assert not opens(domain, 502) and not opens(domain, 502, SILENT_HOST)
    network.await_traffic()
    agent("pause", "web")
    assert opens(domain, 502)
    libvirt.start()
    wait_for(lambda: agent.vm()["kernel"], "the kernel to be recognised again")


def test_patterns_choose_domains_and_start_them_in_observe_mode(agent, libvirt, network, kernel):
    names = ["web", "web 2 \u202e", "web-build", "db"]
    web, odd, *others = [libvirt.define(network, name, kernel, metadata=NOVA) for name in names]
    odd.start("--paused")
    agent.configure(libvirt.settings('protect = ["web*"]\nexcept = ["*-build"]'))
    listed = {vm["name"]: (vm["mode"], vm["phase"]) for vm in agent.json("vm", "list")}
    assert listed == {"web": ("observe", "stopped"), odd.uuid: ("observe", "detection")}
    assert agent.vm(odd.uuid)["domain"]["name"] == r"web 2 \xe2\x80\xae"
    expected = {"instance": r"shop \xc2\x9b2J", "project": "acme", "project_id": "0a1b2c"}
    assert agent.vm()["openstack"] == expected
    assert "acme (0a1b2c)" in agent("vm", "show", "web")

    others[0].start("--paused")
    assert libvirt.attachments_before_qemu() == 1
    web.start("--paused")
    assert libvirt.attachments_before_qemu() == 2

    # A command beats the pattern, both ways, and for good.
    assert agent.json("vm", "protect", "web")["mode"] == "enforce"
    agent("vm", "unprotect", odd.uuid)
    agent.restart()("config", "reload")
    assert [(vm["name"], vm["mode"]) for vm in agent.json("vm", "list")] == [("web", "enforce")]

    late = libvirt.define(network, "web-late", kernel)
    wait_for(lambda: len(agent.json("vm", "list")) == 2, "a new domain to be chosen")
    late.virsh("domrename", "web-later")
    wait_for(lambda: agent.attempt("vm", "show", "web-later").returncode == 0, "its new name")
    agent.configure(libvirt.settings())
    assert [vm["name"] for vm in agent.json("vm", "list")] == ["web"]
    assert "has no domain" in agent.attempt("vm", "protect", "nobody").stderr


@pytest.mark.slow
def test_a_domain_starts_and_runs_on_whatever_ails_xfilter(agent, libvirt, network, kernel):
    domain = libvirt.define(network, "web", kernel)
    agent("vm", "protect", "web")
    agent.process.send_signal(signal.SIGSTOP)
    started = time.monotonic()
    domain.start("--paused")
    assert time.monotonic() - started >= 10, "the hook did not wait for the agent"
    agent.stop(kill=True)
    libvirt.stop()
    libvirt.start()
    assert domain.virsh("domstate") == "paused"
    domain.virsh("destroy")
    domain.start("--paused")

    agent.start()
    assert await_state(agent, "paused")["ports"][0]["hook"]


def test_what_would_leave_a_domain_unguarded_raises_an_alert(agent, libvirt, network, kernel):
    domain = libvirt.define(network, "web", kernel)
    agent("vm", "protect", "web")
    rule = agent.add_rule("deny vm web port 25")
    domain.virsh("undefine")
    domain = libvirt.define(network, "web", kernel)
    assert agent.await_event("vm-replaced")["rules"] == [rule]
    assert agent.vm()["uuid"] == domain.uuid

    libvirt.write_script(libvirt.folder / "xfilter", "#!/bin/sh\n")
    domain.start("--paused")
    assert agent.await_event("hook-missed")["alert"]

    agent.configure('[libvirt]\nuri = "test:///default"')
    assert any("Is libvirt.uri right?" in event["message"] for event in agent.events("error"))
    assert agent.vm()["ports"][0]["hook"]


def test_a_domain_with_a_hardware_uuid_is_read_and_known_to_run(agent, libvirt, network, kernel):
    original = libvirt.define(network, "original", kernel).start("--paused")
    clone = libvirt.define(network, "web", kernel)
    clone.set_hardware_uuid(original.uuid)
    agent("vm", "protect", "web")
    clone.start().await_shell()
    assert original.uuid in clone.virsh("qemu-monitor-command", "query-uuid")
    wait_for(lambda: agent.vm()["kernel"] == clone.release, "its memory to be read", timeout=20)
    assert_scan_is_stopped(agent, clone)

    agent.configure('[libvirt]\nuri = "test:///default"')
    assert any("Is libvirt.uri right?" in event["message"] for event in agent.events("error"))
    assert agent.vm()["ports"][0]["hook"]


@pytest.mark.slow
def test_a_hung_libvirtd_is_reported(agent, libvirt, network, kernel):
    libvirt.define(network, "web", kernel)
    agent("vm", "protect", "web")
    agent("config", "reload")
    libvirt.process.send_signal(signal.SIGSTOP)
    try:
        agent.await_event("libvirt-lost")
        assert "does not answer" in agent.attempt("doctor").stdout
    finally:
        libvirt.process.send_signal(signal.SIGCONT)
    agent.await_event("libvirt-back")


def test_an_interface_without_a_tap_is_reported(agent, libvirt, network, kernel):
    peer = f"<source address='127.0.0.1' port='{OPEN_PORT}'/>"
    bypass = f"<interface type='server'>{peer}<model type='virtio'/><rom enabled='no'/></interface>"
    libvirt.define(network, "web", kernel, devices=bypass).start("--paused")
    done = agent.attempt("vm", "protect", "web")
    assert done.returncode == 0 and "type server has no tap" in done.stderr
    assert agent.await_event("port-refused")["alert"]

    def problems():
        done = agent.attempt("doctor", "--json")
        assert done.returncode == 1
        return [c["check"] for c in json.loads(done.stdout) if c["status"] == "problem"]

    assert problems() == ["vm web"]
    (HOOKS / "xfilter").chmod(0o644)
    try:
        assert problems() == ["libvirt hook", "vm web"]
    finally:
        (HOOKS / "xfilter").chmod(0o755)


def test_a_nic_is_filtered_once_qemu_has_its_tap(agent, libvirt, network, kernel):
    """libvirt never hears of this one."""
    domain = libvirt.define(network, "web", kernel).start("--paused")
    other = libvirt.define(network, "db", kernel).start("--paused")
    agent("vm", "protect", "*")
    tap = {"type": "tap", "id": "late", "ifname": "late0", "script": "no", "downscript": "no"}
    domain.virsh("qemu-monitor-command", json.dumps({"execute": "netdev_add", "arguments": tap}))
    wait_for(lambda: len(agent.vm()["ports"]) == 2, "the new port")
    agent("config", "reload")
    assert [port["hook"] for port in agent.vm()["ports"] if port["name"] == "late0"] == ["tcx"]
    assert len(agent.vm(other.name)["ports"]) == 1


def test_a_libvirtd_in_a_container_needs_no_hook(agent, libvirt, network, kernel):
    with libvirt.in_container():
        domain = libvirt.define(network, "web", kernel, at_boot=SCAN_AT_BOOT)
        agent("vm", "protect", "web")
        assert_boot_scan_is_stopped(agent, domain.start())
        assert agent.events("hook-missed") == []
        checks = {it["check"]: it["status"] for it in agent.json("doctor")}
        assert checks["libvirt's container"] == "ok" and "libvirt hook" not in checks


@pytest.fixture
def lower(network):
    ip(f"link add lower0 up type veth peer upper0\nlink set upper0 master {BRIDGE} up\n")
    yield "lower0"
    ip("link del lower0\n")


@pytest.mark.parametrize("hook", one_quick("tcx", "clsact"))
def test_a_macvtap_has_its_answers_seen_and_its_held_packets_released(
    agent, lower, libvirt, network, kernel, hook
):
    domain = libvirt.define(network, "web", kernel, lower=lower)
    agent.restart("--attach", hook)("vm", "protect", "web")
    domain.start().await_shell()
    assert [(it["name"][:7], it["hook"]) for it in agent.vm()["ports"]] == [("macvtap", hook)]
    # If its answers went unseen, this would be a scan.
    domain.run(f"for n in $(seq 150); do client 198.51.100.$n {OPEN_PORT} 1 0; done", 502)
    assert agent.events("attack-suspected") == []
    assert_only_the_scanner_is_stopped(agent, domain)
    assert agent.counters()["probed_lookups"] > 0

    domain.virsh("destroy")
    domain.start().await_shell()
    agent.restart("--lookup", "tables").add_rule("deny vm web uid 666")
    wait_for(lambda: agent.vm()["kernel"], "the guest to be read")
    network.forget()
    domain.run(f"stream tcp {HOST} {OPEN_PORT} 100000 20 0", 501)
    wait_for(lambda: network.bytes_received == 2_000_000, "the whole transfer")
    assert agent.counters()["released"] > 0 and not opens(domain, 666)
