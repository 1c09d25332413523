"""The patched Xen on two CPUs, where a guest or a destruction can overtake a call."""

import errno

import pytest
from lab import churn
from lab.hypercall import command, counts, outcomes
from lab.waiting import wait_for
from lab.xen import Dom0

pytestmark = [pytest.mark.xen, pytest.mark.slow]


@pytest.fixture(scope="module")
def dom0(lab_network):
    dom0 = Dom0(lab_network, "6.1", patched=True, cpus=2)
    yield dom0
    dom0.stop()


@pytest.mark.parametrize("kind", ["pv", "pvh"])
def test_a_domain_may_be_destroyed_under_its_calls(dom0, shared_domain, kind):
    domain = shared_domain(kind)
    before, hammer = counts(domain)["lookups"], dom0.spawn(command(domain, "hammer"))
    wait_for(lambda: counts(domain)["lookups"] > before + 200, "calls to be under way")
    domain.destroy()
    got = outcomes(hammer.wait())
    assert (got["load"], got["last"]) == (0, errno.ESRCH)
    wait_for(lambda: dom0.domain_numbers() == [], "Xen to free every page of the domain")


@pytest.mark.parametrize("backend", ["auto", "agent"])
def test_no_wrong_process_is_named_while_the_guest_churns(dom0_agent, own_domain, backend):
    domain = own_domain("pv", vcpus=2).create().await_shell()
    dom0_agent.restart(*churn.AGENT_FLAGS).configure(f'[policy]\nbackend = "{backend}"')
    dom0_agent("vm", "protect", "web")
    assert churn.assert_nobody_wrong_is_named(dom0_agent, domain, 100) >= 450
    print(counts(domain))
