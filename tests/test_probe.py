"""The probe, which finds a packet's own socket from the host's kernel.

dom0-agent/datapath/tests/probe.rs has the guests that are damaged on purpose."""

import re
from pathlib import Path

import pytest
from lab import one_shots
from lab.cases import one_quick
from lab.guest import Shape
from lab.network import HOST, OPEN_PORT, SILENT_HOST
from lab.one_shots import DENIED, INNOCENT, assert_only_the_innocent_arrives
from lab.scans import assert_scan_is_stopped, connections, opens
from lab.waiting import wait_for

pytestmark = pytest.mark.matrix
RULE = f"deny uid {DENIED}"


@pytest.fixture
def unprotected(agent, shared_guest, kernel):
    """With one vCPU, a sender seldom gets as far as closing its socket before its packet leaves."""
    return shared_guest(Shape(kernel, cpus=2))


def assert_probed(agent, guest):
    before = agent.counters()["probe_verdicts"]
    assert_only_the_innocent_arrives(guest, "datagram")
    assert agent.counters()["probe_verdicts"] > before + 300


@pytest.mark.parametrize("kind", one_shots.KINDS)
def test_a_denied_user_gets_no_datagram_out_and_another_loses_none(agent, guest, kind):
    agent.add_rule(RULE)
    assert_only_the_innocent_arrives(guest, kind)
    assert agent.rules()[0]["hits"] == 200 and agent.counters()["unknown_senders"] == 0


@pytest.mark.parametrize("kind", ["datagram", "syn"])
def test_a_scan_from_one_shot_sockets_gets_a_rule_that_names_its_user(agent, guest, kind):
    one_shots.assert_a_scan_names_its_user(agent, guest, kind)
    assert connections(guest, INNOCENT, 10, SILENT_HOST) == {"opened": 10, "refused": 0, "lost": 0}


def test_observing_names_the_same_user(agent, unprotected):
    agent.protect(unprotected, "web", "--mode", "observe")
    unprotected.run(f"oneshot syn {SILENT_HOST} 1 300 300 0", DENIED)
    rule = wait_for(agent.observed, "an observed rule")[0]
    assert (rule["uid"], rule["unattributed"]) == (DENIED, False)


def test_connections_under_a_senders_rule_are_not_held(agent, guest):
    agent.add_rule(RULE)
    assert connections(guest, INNOCENT, 100) == {"opened": 100, "refused": 0, "lost": 0}
    assert not opens(guest, DENIED)
    counters = agent.counters()
    assert counters["held"] == 0 and counters["probe_verdicts"] > 100
    shown = r"by the probe: \d{3} decided, 0 left to the agent, 0 missed"
    assert re.search(shown, agent("vm", "show", "web"))
    assert "senders are found by the probe" in agent.attempt("doctor").stdout
    assert 'xfilter_vm_probed{vm="web"} 1' in agent("metrics")


def test_rules_by_user_cgroup_and_process_hold_while_the_agent_is_dead(agent, guest, network):
    guest.run("mkdir -p /sys/fs/cgroup/job/part; rm -f /tmp/go")
    when_told = "while [ ! -e /tmp/go ]; do sleep 0.1; done"
    late = guest.spawn(f"sh -c '{when_told}; exec client {HOST} {OPEN_PORT} 1 0'", INNOCENT)
    for rule in RULE, "deny cgroup /job", f"deny vm web pid {late.pid}":
        agent.add_rule(rule)
    agent.stop(kill=True)

    join = "echo $$ >/sys/fs/cgroup/job/part/cgroup.procs"
    guest.run(f"touch /tmp/go; sh -c '{join}; exec as 503 client {HOST} {OPEN_PORT} 1 0'")
    assert '"lost": 1' in late.wait()
    assert [packet for packet in network.seen() if packet.dst == HOST] == []
    assert opens(guest, INNOCENT)
    for kind in one_shots.KINDS:
        assert_only_the_innocent_arrives(guest, kind)
    assert all(rule["hits"] for rule in agent.start().rules())


def test_with_no_rule_and_no_symptom_or_no_introspection_the_probe_reads_nothing(agent, guest):
    assert connections(guest, INNOCENT, 10)["opened"] == 10
    assert agent.counters()["probe_verdicts"] == agent.counters()["lookups"] == 0
    agent.add_rule(RULE)
    agent.configure('[vm.web]\nintrospection = "off"')
    assert opens(guest, DENIED) and agent.counters()["probe_verdicts"] == 0
    assert agent.vm()["sender_path"] is None


# What to ask of QEMU, and how the guest shows that it got it.
NICS = {
    "packed": ({"nic": "packed=on"}, "grep '^.\\{34\\}1' /sys/class/net/eth0/device/features"),
    "queues": ({"cpus": 2, "queues": 2}, "ls /sys/class/net/eth0/queues/tx-1"),
    "packed-chains": (
        {"nic": "packed=on,indirect_desc=off,any_layout=off"},
        "grep '^.\\{28\\}0.\\{5\\}1' /sys/class/net/eth0/device/features",
    ),
}


@pytest.mark.parametrize("name", one_quick(*NICS))
def test_each_kind_of_queue_is_read(agent, own_guest, kernel, name):
    options, proof = NICS[name]
    guest = own_guest(Shape(kernel, **options)).await_shell()
    guest.run(proof)
    agent.protect(guest)
    agent.add_rule(RULE)
    assert_probed(agent, guest)
    guest.run(f"stream tcp {HOST} {OPEN_PORT} 100000 20 0", INNOCENT)
    assert_probed(agent, guest)


def test_a_guest_is_followed_from_its_boot_and_through_a_reload_of_its_driver(
    agent, own_guest, kernel
):
    guest = own_guest(Shape(kernel))
    agent.protect(guest)
    agent.add_rule(RULE)
    guest.await_shell().run("ping -c 1 192.0.2.1")
    wait_for(lambda: agent.vm()["sender_path"] == "probe", "the probe")
    assert_probed(agent, guest)
    agent.stop(kill=True)
    guest.run("rmmod virtio_net; insmod /modules/*virtio_net.ko; ip link set eth0 up")
    guest.run(f"ip address add {guest.address}/24 dev eth0; ip route add default via 192.0.2.1")
    assert_only_the_innocent_arrives(guest, "datagram")
    agent.start()


def test_another_nic_keeps_the_held_path(agent, own_guest):
    guest = own_guest(Shape("dom0", nic_model="e1000", modules=("e1000",))).await_shell()
    agent.protect(guest)
    assert_scan_is_stopped(agent, guest)
    vm = agent.vm()
    assert (vm["sender_path"], vm["sender_path_note"]) == ("held", "the guest has no virtio NIC")
    assert vm["counters"]["probed_lookups"] == 0 < vm["counters"]["lookups"]


def test_twin_guests_with_rps_are_never_taken_for_each_other(agent, own_guest, kernel, network):
    # Without KASLR, what lies at one guest's addresses makes sense in the other too.
    twins = [own_guest(Shape(kernel, command_line="nokaslr")) for _ in range(2)]
    agent.restart("--log-senders")
    for name, twin in zip("ab", twins, strict=True):
        agent.protect(twin.await_shell(), name)
        for uid in DENIED, INNOCENT:
            agent.add_rule(f"allow vm {name} uid {uid}")
    # The host's second CPU then runs the programs, in whatever task it has.
    for twin in twins:
        Path(f"/sys/class/net/{twin.tap}/queues/rx-0/rps_cpus").write_text("2")
    for twin, uid in zip(twins, (DENIED, INNOCENT), strict=True):
        twin.send(f"as {uid} flood udp 2001:db8:1::{uid} 1 800 800 1")
    for twin in twins:
        twin.result()
    wait_for(lambda: len(agent.senders()) >= 1600, "every flow's lookup")
    named = {(it["dst"], it.get("uid")) for it in agent.senders() if it["kind"] != "unknown"}
    assert named == {(f"2001:db8:1::{uid}", uid) for uid in (DENIED, INNOCENT)}
    counters = [agent.counters(name) for name in "ab"]
    assert sum(it["lookups"] - it["probed_lookups"] for it in counters) > 0, counters
