"""Debian's Xen as it comes: domains are found and followed, and read from dom0."""

import pytest
from lab import libvmi, views
from lab.cases import one_quick
from lab.network import HOST, HOST6, OPEN_PORT
from lab.scans import assert_only_the_scanner_is_stopped, assert_scan_is_stopped, opens
from lab.waiting import wait_for
from lab.xen import KINDS, Dom0

pytestmark = pytest.mark.xen
DENIED_HOST = "198.51.100.66"
ONLY_EMULATED_NIC = "xen_emul_unplug=ide-disks module_blacklist=xen_netfront"
SENDS_AT_BOOT = f'at_boot="stream udp {DENIED_HOST} {OPEN_PORT} 1 100000 50"'


@pytest.fixture(scope="module")
def dom0(lab_network):
    dom0 = Dom0(lab_network, "6.1", patched=False)
    yield dom0
    dom0.stop()


@pytest.mark.parametrize("kind", one_quick(*KINDS))
def test_a_scan_is_stopped_from_dom0(dom0_agent, shared_domain, kind):
    domain = shared_domain(kind)
    vm = dom0_agent.json("vm", "protect", "web")
    assert (vm["kernel"], vm["profile"]) == (domain.release, "guest RAM"), vm["reason"]
    assert (vm["memory"], vm["inspector"]) == ("foreign", "agent")
    assert "not patched" in vm["inspector_note"]
    assert_only_the_scanner_is_stopped(dom0_agent, domain)
    assert dom0_agent.counters()["hypervisor_lookups"] == 0
    domain.end_jobs()
    domain.run("hoard 3 6")
    assert views.assert_same_processes(dom0_agent, domain) and views.assert_same_sockets(
        dom0_agent, domain
    )


@pytest.mark.slow
def test_commands_and_policies_work_as_on_kvm(dom0_agent, shared_domain):
    agent, domain = dom0_agent, shared_domain("pv")
    assert "Xen has no domain" in agent.attempt("vm", "protect", "db").stderr
    assert "Xen has no domain" in agent.attempt("vm", "protect", "0").stderr
    vm = agent.json("vm", "protect", domain.domid, "--mode", "observe")
    assert (vm["name"], vm["domain"]["state"]) == ("web", "running")
    assert vm["tap"] == f"vif{domain.domid}.0"
    assert vm["uuid"] in domain.dom0.run("xl list -v web")

    rule = agent.add_rule(f"deny vm {domain.domid} uid 666")
    assert opens(domain, 666)
    agent("vm", "protect", vm["uuid"], "--mode", "enforce")
    assert [opens(domain, uid, host) for uid in (501, 666) for host in (HOST, HOST6)] == [
        1,
        1,
        0,
        0,
    ]
    assert agent.json("explain", "web", f"{HOST}:80", "--uid", 666)["rule"]["id"] == rule
    assert all(trial["fits"] for trial in agent.json("profile", "verify", "web"))
    checks = {check["check"]: check["status"] for check in agent.json("doctor")}
    assert (checks["xen"], checks["xen hook"], checks["vm web"]) == ("ok",) * 3
    agent("pause", "web")
    assert opens(domain, 666)
    agent("resume")

    agent.configure('[vm.web]\non-failure = "closed"')
    agent.stop(kill=True)
    assert not opens(domain, 501)
    agent.start()
    wait_for(lambda: agent.vm()["kernel"], "the new agent to read the guest", 60)
    assert (opens(domain, 501), opens(domain, 666)) == (True, False)
    agent("vm", "unprotect", "web")
    assert opens(domain, 666)


@pytest.mark.libvmi
@pytest.mark.parametrize("kind", ["pv", "pvh"])
@pytest.mark.slow
def test_a_scan_is_stopped_through_libvmi(dom0_agent, shared_domain, kind):
    libvmi.require()
    domain = shared_domain(kind)
    limits = domain.dom0.memory_limits()
    dom0_agent.configure('[policy]\nbackend = "libvmi"')
    vm = dom0_agent.json("vm", "protect", "web")
    assert vm["memory"] == "libvmi", vm["reason"]
    assert_only_the_scanner_is_stopped(dom0_agent, domain)
    assert domain.dom0.memory_limits() == limits
    domain.destroy()
    wait_for(lambda: domain.dom0.domain_numbers() == [], "LibVMI to let go of the domain's pages")


def assert_filtered_from_the_start(agent, domain):
    def hits():
        return agent.rules()[0]["hits"]

    before = hits()
    wait_for(lambda: hits() > before + 5, "what the guest sends at boot to be dropped", 60)
    assert [packet for packet in domain.network.seen() if packet.dst == DENIED_HOST] == []
    assert agent.events("hook-missed") == agent.events("port-refused") == []
    wait_for(lambda: agent.vm()["kernel"], "the kernel", 60)
    assert (opens(domain, 501), opens(domain, 666)) == (True, False)


@pytest.mark.slow
def test_a_domain_is_followed_through_its_life_and_keeps_its_rules(dom0_agent, own_domain, dom0):
    agent = dom0_agent
    agent.configure('[xen]\nprotect = ["w*"]\n[policy]\nmode = "enforce"')
    agent.add_rule(f"deny ip {DENIED_HOST}")
    domain = own_domain("pv", command_line=SENDS_AT_BOOT)
    domain.settings["vif"][0] += ",vifname=web0"
    domain.create()
    assert [(port["name"], port["hook"]) for port in agent.vm()["ports"]] == [("web0", "clsact")]
    agent.add_rule("deny vm web uid 666")
    assert_filtered_from_the_start(agent, domain.await_shell())

    first = domain.domid
    domain.send("reboot -f")
    wait_for(lambda: dom0.domain_numbers() == [first + 1], "the reboot", 120)
    assert_filtered_from_the_start(agent, domain.await_shell())

    dom0.run(
        "xl save web /tmp/saved && xl restore /tmp/saved >/tmp/xl 2>&1 && rm /tmp/saved",
        timeout=400,
    )
    assert_filtered_from_the_start(agent, domain.connect_console())

    uuid = agent.vm()["uuid"]
    domain.destroy()
    wait_for(lambda: agent.vm()["phase"] == "stopped", "the agent to notice")
    wait_for(lambda: dom0.domain_numbers() == [], "the agent to let go of the domain's pages")
    agent.restart()
    assert_filtered_from_the_start(agent, domain.create().await_shell())
    assert agent.vm()["uuid"] != uuid
    assert_scan_is_stopped(agent, domain)

    dom0.run("xl network-attach web bridge=xenbr0")
    assert [port["hook"] for port in agent.vm()["ports"]] == ["clsact"] * 2
    dom0.run("xl network-detach web 1")
    wait_for(lambda: len(agent.vm()["ports"]) == 1, "the port to go")

    for rule in agent.rules():
        agent("rule", "del", rule["id"])
    domain.destroy()
    wait_for(lambda: agent.json("vm", "list") == [], "a VM without rules to be let go")


@pytest.mark.slow
def test_a_domain_keeps_its_rules_when_it_migrates_or_is_renamed(dom0_agent, own_domain, dom0):
    agent = dom0_agent
    agent.configure('[xen]\nprotect = ["web", "old"]\n[policy]\nmode = "enforce"')
    agent.add_rule(f"deny ip {DENIED_HOST}")
    own_domain("pv", name="web10", memory=128, ramdisk="", vif=[]).create("-p")
    domain = own_domain("pv", command_line=SENDS_AT_BOOT).create().await_shell()
    agent.add_rule("deny vm web uid 666")
    first = domain.domid
    dom0.run("xl migrate -s '' web 'xl migrate-receive' >/tmp/xl 2>&1", timeout=400)
    assert agent.vm()["domain"] == {"name": "web", "number": first + 1, "state": "running"}
    assert_filtered_from_the_start(agent, domain.connect_console())

    dom0.run("xl rename web old")
    own_domain("pv").create("-p")
    assert [(vm["name"], vm["ports"][0]["hook"]) for vm in agent.json("vm", "list")] == [
        ("old", "clsact"),
        ("web", "clsact"),
    ]
    assert agent.rules()[1]["vm"] == "old"
    assert (opens(domain, 501), opens(domain, 666)) == (True, False)


@pytest.mark.slow
def test_a_script_without_the_hook_is_reported_and_its_vif_filtered(dom0_agent, own_domain, dom0):
    dom0_agent.configure('[xen]\nprotect = ["*"]')
    dom0.run("cd /etc/xen/scripts; grep -v call_hooks vif-bridge >vif-own; chmod +x vif-own")
    domain = own_domain("pv")
    domain.settings["vif"][0] += ",script=vif-own"
    domain.create("-p")
    wait_for(lambda: [vm for vm in dom0_agent.json("vm", "list") if vm["ports"]], "the vif", 60)
    assert dom0_agent.vm()["ports"][0]["hook"] == "clsact"
    assert 'vif-own" runs no hook' in dom0_agent("doctor")


@pytest.mark.slow
def test_the_emulated_nic_of_an_hvm_guest_is_filtered_too(dom0_agent, own_domain):
    agent = dom0_agent
    agent.configure('[xen]\nprotect = ["*"]\n[policy]\nmode = "enforce"')
    agent.add_rule(f"deny ip {DENIED_HOST}")
    agent.add_rule("deny uid 666")
    domain = own_domain("hvm", command_line=f"{ONLY_EMULATED_NIC} {SENDS_AT_BOOT}")
    domain.settings["vif"][0] += ",model=virtio-net-pci"
    domain.create()
    vif = f"vif{domain.domid}.0"
    assert {port["name"] for port in agent.vm()["ports"] if port["hook"]} == {vif, f"{vif}-emu"}
    assert_filtered_from_the_start(agent, domain.await_shell())
    assert_scan_is_stopped(agent, domain)
    assert domain.dom0.run(f"cat /sys/class/net/{vif}/statistics/rx_packets") == "0"


@pytest.mark.slow
def test_a_domain_starts_while_the_agent_hangs(dom0_agent, own_domain, dom0):
    dom0_agent.configure('[xen]\nprotect = ["*"]\n[policy]\nmode = "enforce"')
    dom0.run(f"kill -STOP {dom0_agent.job.pid}")
    try:
        domain = own_domain("pv").create().await_shell()
    finally:
        dom0.run(f"kill -CONT {dom0_agent.job.pid}")
    assert opens(domain, 501)
    wait_for(lambda: dom0_agent.json("vm", "list"), "the agent to catch up", 60)
    dom0_agent.add_rule(f"deny ip {HOST}")
    assert not opens(domain, 501)
