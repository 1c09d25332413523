"""Proxmox VE's VMs through their whole life, on a stand-in that runs real QEMUs."""

import uuid

import pytest
from lab.network import HOST, HOST6, OPEN_PORT
from lab.proxmox import CLUSTER, NODE, OTHER_NODE, Proxmox
from lab.scans import assert_only_the_scanner_is_stopped, assert_scan_is_stopped, opens
from lab.waiting import wait_for

ALL = '[proxmox]\nprotect = ["*"]\n'
ENFORCE = '[policy]\nmode = "enforce"'


@pytest.fixture
def proxmox(agent, network):
    with Proxmox(network) as proxmox:
        yield proxmox


def listed(agent):
    return {vm["domain"]["number"]: vm for vm in agent.json("vm", "list")}


def await_ports(agent, vmid, count):
    def hooks():
        return [port["hook"] for port in listed(agent).get(vmid, {}).get("ports", [])]

    wait_for(lambda: hooks() == ["tcx"] * count, f"{count} ports to be filtered")


def await_kernel(agent, vm):
    wait_for(lambda: agent.vm(vm.vmid)["kernel"] == vm.release, "the guest to be read")


def test_a_scan_is_stopped_after_every_event_of_a_vms_life(agent, proxmox, network, kernel):
    agent.configure(ALL + ENFORCE)
    # It is the first that the guest sends, and nothing has told of the VM before its tap.
    agent.add_rule(f"deny ip {HOST} port 9")
    vm = proxmox.create(101, "web", kernel, at_boot=f"stream udp {HOST} 9 1 100000 20")
    vm.start().await_shell()
    wait_for(lambda: agent.rules()[0]["hits"], "the guest's first packets")
    assert network.probed() == set()

    vm.replug(FIREWALL="1", RATE="100mbit")
    vm.rename("shop")
    agent("config", "reload")
    assert [it["name"] for it in agent.json("vm", "list")] == ["shop"]
    vm.rename("web")
    agent.restart()
    wait_for(lambda: listed(agent).get(101, {}).get("name") == "web", "its first name")
    await_kernel(agent, vm)
    assert opens(vm, 501) and network.probed() == set()
    assert agent.events("vm-unprotected") == agent.events("filter-restored") == []
    vm.end_jobs()
    agent("rule", "del", 1)
    assert_only_the_scanner_is_stopped(agent, vm)

    vm.stop()
    wait_for(lambda: agent.vm(101)["domain"]["state"] == "stopped", "the VM to stop")
    vm.start().await_shell()
    vm.end_jobs()
    assert_scan_is_stopped(agent, vm)

    vm.add_nic("52:54:00:00:01:01")
    await_ports(agent, 101, 2)
    wait_for(lambda: "eth1" in vm.run("ls /sys/class/net"), "the guest to see its new NIC")
    vm.run(f"ip link set eth0 down; ip link set eth1 up; ip address add {vm.address}/24 dev eth1")
    vm.run("ip route add 198.51.100.0/24 via 192.0.2.1; ping -c 1 192.0.2.1")
    assert_scan_is_stopped(agent, vm)
    assert {event["kind"] for event in agent.events() if event["alert"]} == {"attack-confirmed"}
    assert {it["vm"] for it in agent.json("incident", "list", "--vm", 101)} == {"web"}
    assert agent.attempt("summary", "--vm", 999).returncode == 1


def test_copies_and_namesakes_are_vms_of_their_own(agent, proxmox, kernel):
    original = proxmox.create(101, "web", kernel)
    proxmox.create(102, "web", kernel, hardware=original.hardware)
    proxmox.create(103, "104", kernel)
    proxmox.create(104, "db", kernel)
    proxmox.create(105, "elsewhere", kernel, node=OTHER_NODE)
    (CLUSTER / "lxc/200.conf").touch()
    (check,) = (it for it in agent.json("doctor") if it["status"] == "warning" and "]" in it["fix"])
    *_, table, line, command = check["fix"].splitlines()
    agent.config.write_text(f"{table}\n{line}\nexcept = [104]\n[vm.102]\non-failure = 'closed'")
    agent(*command.split()[1:])
    vms = listed(agent)
    assert {vmid: vm["domain"]["name"] for vmid, vm in vms.items()} == {
        101: "web",
        102: "web",
        103: "vm103",
    }
    assert [vms[it]["policy"]["on-failure"] for it in (101, 102)] == ["open", "closed"]
    assert {vm["mode"] for vm in vms.values()} == {"observe"}
    assert "VMs 101 and 102 are both" in agent.attempt("vm", "protect", "web").stderr
    assert "is a container" in agent.attempt("vm", "protect", 200).stderr
    assert "has no domain" in agent.attempt("vm", "protect", 105).stderr

    # Its number goes to another tenant's VM, which gets none of its rules.
    rule = agent.add_rule("deny port 25 vm 101")
    proxmox.create(101, "web", kernel, hardware=str(uuid.uuid4()))
    agent("config", "reload")
    assert agent.await_event("vm-replaced")["rules"] == [rule]
    assert listed(agent)[101]["uuid"] != vms[101]["uuid"]
    assert listed(agent)[102]["uuid"] == vms[102]["uuid"]


def test_commands_take_patterns(agent, proxmox, kernel):
    for vmid, name in (101, "web-1"), (102, "web-2"), (201, "db"), (202, "1x"):
        proxmox.create(vmid, name, kernel)
    assert [it["name"] for it in agent.json("vm", "protect", "web-*")] == ["web-1", "web-2"]
    assert "db is observed" in agent("vm", "protect", "2?1", "--mode", "observe")
    assert [it["name"] for it in agent.json("vm", "protect", "1*")] == ["web-1", "web-2"]
    agent("vm", "set", "1*", "on-failure=closed")
    assert "failed for 3 of 3" in agent.attempt("vm", "set", "*", "on-failure=ajar").stderr
    own = {vmid: vm["policy"]["on-failure"] for vmid, vm in listed(agent).items()}
    assert own == {101: "closed", 102: "closed", 201: "open"}
    agent("vm", "unprotect", "web-?")
    assert [it["name"] for it in agent.restart().json("vm", "list")] == ["db"]
    agent.configure("[proxmox]\nexcept = [102]")
    assert [it["name"] for it in agent.json("vm", "protect", "web-*")] == ["web-1"]
    for command in "protect", "unprotect":
        assert 'fits "mail*"' in agent.attempt("vm", command, "mail*").stderr


def test_filters_stay_while_the_clusters_files_are_away(agent, proxmox, kernel):
    proxmox.create(101, "web", kernel).start("-S")
    agent.configure(ALL)
    (CLUSTER / "nodes").rename(CLUSTER / "away")
    agent("config", "reload")
    assert "pve-cluster" in agent.await_event("proxmox-failed")["message"]
    assert "pve-cluster" in agent.attempt("doctor").stdout
    await_ports(agent, 101, 1)


def test_an_old_kernel_is_refused_before_it_can_fail_a_start(agent, proxmox, kernel):
    agent.restart("--attach", "clsact").configure(ALL)
    vm = proxmox.create(101, "web", kernel).start("-S")
    assert "Linux 6.6" in agent.await_event("port-refused")["message"]
    vm.replug(RATE="100mbit")


@pytest.mark.slow
def test_a_vm_that_migrates_away_and_back_has_its_rules(agent, proxmox, network, kernel):
    """Its state passes through a file, as both ends' taps have one name."""
    vm = proxmox.create(101, "web", kernel).start().await_shell()
    agent.configure(ALL + ENFORCE)
    agent.add_rule(f"deny ip {HOST6} vm 101 uid 666")
    vm.spawn(f"client {HOST6} {OPEN_PORT} 100000 20", 666)
    wait_for(lambda: agent.rules()[0]["hits"], "the rule to be hit")
    vm.monitor("migrate", uri=f"exec:cat >{vm.folder}/state")
    vm.await_migration()
    vm.move_to(OTHER_NODE)
    assert agent.vm(101)["ports"][0]["hook"]
    vm.stop()
    wait_for(lambda: listed(agent) == {}, "the VM to leave")

    vm.start("-incoming", "defer", "-S")
    await_ports(agent, 101, 1)
    vm.monitor("migrate-incoming", uri=f"exec:cat {vm.folder}/state")
    vm.await_migration()
    hits = agent.rules()[0]["hits"]
    vm.move_to(NODE)
    vm.monitor("cont")
    wait_for(lambda: agent.rules()[0]["hits"] > hits, "the rule to be hit again")
    assert [packet for packet in network.seen() if packet.dst == HOST6] == []
    assert opens(vm, 501, HOST6)
    assert_scan_is_stopped(agent, vm)
