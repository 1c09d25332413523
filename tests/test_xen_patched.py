"""The inspector inside Xen, and the hypercall that reaches it."""

import errno

import pytest
from lab.cases import one_quick
from lab.hypercall import command, counts, outcomes
from lab.network import HOST, HOST6, OPEN_PORT
from lab.scans import (
    assert_only_the_scanner_is_stopped,
    assert_scan_is_stopped,
    nmap,
    opens,
    scan_until_blocked,
)
from lab.waiting import wait_for
from lab.xen import KINDS, Dom0

pytestmark = [pytest.mark.xen, pytest.mark.late]
# The scope groups the tests by kind, which saves boots.
on_pv_and_pvh = pytest.mark.parametrize("kind", one_quick("pv", "pvh"), scope="module")


@pytest.fixture(scope="module")
def dom0(lab_network):
    dom0 = Dom0(lab_network, "6.1", patched=True)
    yield dom0
    dom0.stop()


@pytest.mark.parametrize("kind", one_quick(*KINDS), scope="module")
def test_a_scan_is_stopped_by_lookups_in_the_hypervisor(dom0_agent, shared_domain, kind):
    domain = shared_domain(kind)
    before = counts(domain)["lookups"]
    vm = dom0_agent.json("vm", "protect", "web")
    assert (vm["kernel"], vm["inspector"]) == (domain.release, "hypervisor"), vm
    assert_only_the_scanner_is_stopped(dom0_agent, domain)
    domain.end_jobs()
    counters, by_xen = dom0_agent.counters(), counts(domain)["lookups"] - before
    print(counters, counts(domain))
    assert by_xen >= counters["hypervisor_lookups"] >= 0.9 * counters["lookups"] > 50


@on_pv_and_pvh
def test_bad_arguments_each_give_their_error(dom0, shared_domain, kind):
    domain = shared_domain(kind)
    got = outcomes(dom0.run(command(domain, "misuse")))
    expected = {name: errno.EFAULT for name in got if name.startswith("pointer ")}
    expected |= {
        name: errno.EINVAL for name in got if name.split()[0] in ("size", "value", "profile")
    }
    assert len(expected) == 24
    assert got == expected | {
        "valid load": 0,
        "valid copy": 0,
        "copied the kernel": 1,
        "copied Xen": 0,
        "copy through any page": 0,
        "copied through any page": 0,
        "another version": errno.EACCES,
        "unknown command": errno.EOPNOTSUPP,
        "domain that never was": errno.ESRCH,
        "domain id of Xen": errno.ESRCH,
        "domain id for self": errno.ESRCH,
        "dom0": errno.EPERM,
        "tag of another boot": errno.ENOENT,
        "valid search": 0,
        "searched": 4,
    }
    assert opens(domain, 501)


@on_pv_and_pvh
def test_a_guest_may_not_call(shared_domain, kind):
    domain = shared_domain(kind)
    # Of a domain that does not exist, only Xen's own check of the caller says EPERM.
    for target in [0, domain.domid, 31000]:
        assert outcomes(domain.run(f"hypercall count {target}"))["outcome"] == errno.EPERM


@on_pv_and_pvh
def test_a_cyclic_list_and_a_held_lock_give_errors(dom0, shared_domain, kind):
    domain = shared_domain(kind)
    damage, before = command(domain, "damage"), counts(domain)
    got = outcomes(dom0.run(f"xl pause web; {damage}; xl unpause web"))
    errors = {"cyclic": errno.E2BIG, "locked": errno.EAGAIN}
    assert got == errors | {"load": 0, "broken": 0, "broken is torn": 1, "mended": 0}
    # Xen paused it for the profile, and for the list that seemed to keep changing.
    after = counts(domain)
    assert [after[name] - before[name] for name in ("too long", "pauses")] == [1, 2]
    assert opens(domain, 501)


@pytest.mark.parametrize("backend", one_quick("agent", "helper"))
def test_another_backend_keeps_the_lookups_out_of_xen(dom0_agent, dom0, shared_domain, backend):
    domain = shared_domain("pv")
    dom0_agent.configure(f'[vm.web]\nbackend = "{backend}"')
    helper, before = dom0.spawn("xfilter-helper"), counts(domain)
    assert dom0_agent.json("vm", "protect", "web")["inspector"] == backend
    assert_scan_is_stopped(dom0_agent, domain)
    assert counts(domain)["lookups"] == before["lookups"]
    helper.stop()


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "target"), [("-sS", HOST), ("-sU --min-rate 200", HOST6)])
def test_raw_and_udp_scans_are_stopped(dom0_agent, shared_domain, flags, target):
    domain = shared_domain("pv")
    dom0_agent("vm", "protect", "web")
    scanner, rule = scan_until_blocked(dom0_agent, domain, nmap(flags, target), 0)
    assert (rule["pid"], rule["uid"], rule["ip"]) == (scanner.pid, 0, target)


@pytest.mark.slow
def test_the_agent_does_what_xen_cannot(dom0_agent, dom0, shared_domain):
    agent, domain = dom0_agent.restart("--lookup", "traversal"), shared_domain("pv")
    agent("vm", "protect", "web")
    agent.add_rule("deny vm web comm stream")

    def lookups_in_xen_for_a_denial():
        before, hits = agent.counters(), agent.rules()[0]["hits"]
        domain.spawn(f"stream tcp {HOST} {OPEN_PORT} 1 1 0", 666)
        wait_for(lambda: agent.rules()[0]["hits"] > hits, "the denial", 120, every=1)
        after = agent.counters()
        assert after["lookups"] > before["lookups"] and after["unknown_senders"] == 0
        return after["hypervisor_lookups"] - before["hypervisor_lookups"]

    # Another caller's profile takes the place of the agent's.
    dom0.run(command(domain, "misuse"))
    assert lookups_in_xen_for_a_denial() > 0
    domain.end_jobs()
    domain.run("hoard 1 4000", timeout=600)
    too_long = counts(domain)["too long"]
    assert lookups_in_xen_for_a_denial() == 0
    assert counts(domain)["too long"] > too_long
    assert [packet for packet in domain.network.seen() if packet.dst == HOST] == []
