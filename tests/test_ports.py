"""Sharing a port with the host's other users of it."""

import socket
import subprocess

import pytest
from lab.cases import one_quick, one_quick_row
from lab.kernels import output
from lab.network import HOST, HOST6, OPEN_PORT
from lab.scans import assert_scan_is_stopped, opens
from lab.waiting import wait_for

HOOKS = pytest.mark.parametrize("hook", ["tcx", "clsact"])


@pytest.fixture
def tc(unprotected):
    """Changes the guest's tap, for this test only."""

    def clear():
        for parent in ("ingress", "clsact", "root"):
            command = ["tc", "qdisc", "del", "dev", unprotected.tap, parent]
            subprocess.run(command, capture_output=True)

    clear()
    yield lambda text: output("tc", *text.replace("TAP", f"dev {unprotected.tap}").split())
    clear()


@HOOKS
@pytest.mark.parametrize("chain", ["bridge forward", "netdev ingress device TAP"])
def test_released_packets_still_meet_the_hosts_firewall(agent, unprotected, network, hook, chain):
    agent.restart("--attach", hook, "--log-senders").protect(unprotected)
    agent.add_rule("deny vm web uid 666")
    family, chain = chain.replace("TAP", unprotected.tap).split(" ", 1)
    rules = f"type filter hook {chain} priority 0; meta mark != 0 drop; ip daddr {HOST} drop;"
    output("nft", f"table {family} host {{ chain guests {{ {rules} }}; }}")
    try:
        assert (opens(unprotected, 501), opens(unprotected, 501, HOST6)) == (False, True)
    finally:
        output("nft", f"delete table {family} host")
    assert agent.counters()["released"] >= 3
    assert [packet for packet in network.seen() if packet.dst == HOST] == []


@HOOKS
def test_released_packets_meet_later_tc_filters_once(agent, unprotected, tc, hook):
    tc("qdisc add TAP clsact")
    match = f"match ip dport {OPEN_PORT} 0xffff match u8 2 0xff at 33"
    tc(f"filter add TAP ingress prio 9 protocol ip u32 {match} action mirred egress mirror dev lo")
    agent.restart("--attach", hook).protect(unprotected)
    agent.add_rule("deny vm web uid 666")
    assert (opens(unprotected, 501), opens(unprotected, 666)) == (True, False)
    agent("vm", "unprotect", "web")
    assert " 1 pkt " in tc("-s filter show TAP ingress")


@pytest.mark.parametrize(
    "removal", ["link", *one_quick("filter", "pin", "qdisc", "hold down", "hold gone")]
)
def test_a_removed_filter_is_put_back_and_reported(agent, unprotected, tc, removal):
    agent.restart("--attach", "tcx" if removal in ("link", "pin") else "clsact").protect(
        unprotected
    )
    agent.add_rule(f"deny ip {HOST6}")
    pins = agent.run_dir / "bpf"
    {
        "link": lambda: output("bpftool", "link", "detach", "pinned", *pins.rglob("ingress")),
        "pin": lambda: next(pins.rglob("egress")).unlink(),
        "hold down": lambda: output("ip", "link", "set", "xfhold0", "down"),
        "hold gone": lambda: output("ip", "link", "del", "xfhold0"),
        "filter": lambda: tc("filter del TAP ingress"),
        "qdisc": lambda: tc("qdisc del TAP clsact"),
    }[removal]()
    event = agent.await_event("filter-restored", timeout=10)
    assert (event["alert"], event["port"]) == (True, unprotected.tap)
    assert not opens(unprotected, 501, HOST6)
    assert_scan_is_stopped(agent, unprotected)


@pytest.mark.parametrize(
    ("hook", "placement"), one_quick_row(("clsact", "ingress"), ("tcx", "tcx"))
)
def test_the_qdiscs_of_a_rate_limit_are_shared_and_left_as_they_were(
    agent, unprotected, tc, hook, placement
):
    tc("qdisc add TAP root handle 1: htb default 1")
    tc("class add TAP parent 1: classid 1:1 htb rate 100mbit")
    tc("qdisc add TAP ingress")
    assert agent.restart("--attach", hook).protect(unprotected)["ports"][0]["hook"] == placement
    # If its answers went unseen, this would be a scan.
    unprotected.run(f"for n in $(seq 150); do client 198.51.100.$n {OPEN_PORT} 1 0; done", 502)
    assert agent.events("attack-suspected") == []
    assert_scan_is_stopped(agent, unprotected)
    agent("vm", "unprotect", "web")
    assert [line.split()[1] for line in tc("qdisc show TAP").splitlines()] == ["htb", "ingress"]
    assert tc("filter show TAP ingress") == tc("filter show TAP parent 1:") == ""


@pytest.mark.parametrize(
    ("clash", "reason"),
    [
        (["qdisc add TAP ingress", "qdisc add TAP root tbf rate 9mbit burst 9k limit 99k"], "tbf"),
        (["qdisc add TAP clsact", "filter add TAP ingress prio 1 u32 match u8 0 0"], "priority 1"),
    ],
    ids=["root qdisc", "first filter"],
)
def test_a_port_that_cannot_be_shared_is_refused_with_the_reason(
    agent, unprotected, tc, clash, reason
):
    for change in clash:
        tc(change)
    before = tc("qdisc show TAP"), tc("filter show TAP ingress")
    agent.restart("--attach", "clsact")
    done = agent.attempt("vm", "protect", "web", "--qmp", unprotected.qmp, "--tap", unprotected.tap)
    assert done.returncode == 1 and "cannot share the port" in done.stderr and reason in done.stderr
    assert (tc("qdisc show TAP"), tc("filter show TAP ingress")) == before
    assert agent.json("vm", "list") == [] and opens(unprotected, 501)


def test_a_clash_that_comes_later_is_reported_until_it_is_mended(agent, unprotected, tc):
    agent.restart("--attach", "clsact").protect(unprotected)
    tc("qdisc add TAP root tbf rate 9mbit burst 9k limit 99k")
    script = f"qdisc del dev {unprotected.tap} clsact\nqdisc add dev {unprotected.tap} ingress\n"
    subprocess.run(["tc", "-batch", "-"], input=script, text=True, check=True)
    assert "tbf" in agent.await_event("port-refused")["message"]
    assert agent.vm()["phase"] == "unfiltered"
    tc("qdisc del TAP ingress")
    wait_for(lambda: agent.vm()["phase"] == "detection", "the port to be filtered again")


@HOOKS
def test_a_restart_takes_up_the_programs_and_the_hold_device(agent, unprotected, hook):
    def in_use():
        pins = sorted((agent.run_dir / "bpf").rglob("*_xf_*"))
        programs = [output("bpftool", "prog", "show", "pinned", it).split(":")[0] for it in pins]
        return programs, [it for it in socket.if_nameindex() if it[1].startswith("xfhold")]

    agent.restart("--attach", hook).protect(unprotected)
    agent.add_rule("deny vm web uid 666")
    programs, devices = in_use()
    assert (len(programs), len(devices)) == (4, 1)
    agent.restart("--attach", hook, "--lookup", "tables")
    wait_for(lambda: agent.vm()["kernel"], "the guest to be read")
    assert in_use() == (programs, devices)
    assert (opens(unprotected, 501), opens(unprotected, 666)) == (True, False)
    assert agent.counters()["released"] > agent.counters()["overflowed"] == 0

    agent.stop()
    assert opens(unprotected, 666), "with no agent, on-failure holds at once"
    agent("detach")
    assert in_use() == ([], [])
    agent.start()
