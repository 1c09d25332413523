"""A port as Neutron sets it up in OVN, with a security group and a rate limit."""

import json

import pytest
from lab.agent import Remote
from lab.debian_host import SCAN, Host
from lab.network import HOST, HOST6, OPEN_PORT
from lab.scans import assert_scan_is_stopped, opens
from lab.waiting import wait_for

pytestmark = pytest.mark.slow
SET_UP = """
systemctl start ovn-central ovn-host
ovsdb-client wait unix:/run/ovn/ovnnb_db.sock OVN_Northbound connected
ovs-vsctl add-br br-ex -- add-port br-ex eth0 -- set open . external-ids:ovn-encap-type=geneve \
    external-ids:ovn-encap-ip=127.0.0.1 external-ids:ovn-bridge-mappings=public:br-ex \
    external-ids:ovn-remote=unix:/run/ovn/ovnsb_db.sock
ovn-nbctl ls-add net -- lsp-add net uplink -- lsp-set-type uplink localnet \
    -- lsp-set-addresses uplink unknown -- lsp-set-options uplink network_name=public
ovn-nbctl lsp-add net vm -- lsp-set-addresses vm '{own}' -- lsp-set-port-security vm '{own}'
ovn-nbctl pg-add group vm
ovn-nbctl acl-add group from-lport 1001 'inport == @group && ip' drop \
    -- acl-add group to-lport 1001 'outport == @group && ip' drop \
    -- acl-add group from-lport 1002 'inport == @group && ip4' allow-related
ovs-vsctl --may-exist add-br br-int -- add-port br-int tap0 \
    -- set Interface tap0 external-ids:iface-id=vm
ovn-nbctl --wait=hv wait-until Logical_Switch_Port vm up=true
"""


@pytest.fixture
def host(network):
    host = Host(network, "6.1")
    try:
        inner = host.await_shell().install_and_start().inner
        own = f"{inner.mac} {inner.address} {inner.address6}"
        for command in SET_UP.format(own=own).strip().splitlines():
            host.run(command, timeout=300)
        yield host
    finally:
        host.stop()


def test_a_scan_is_stopped_and_the_group_and_the_limit_hold(host):
    agent, guest = Remote(host), host.inner
    agent.protect(guest)
    wait_for(lambda: opens(guest, 502), "OVN's flows", 120)
    bystander = guest.spawn(f"client {HOST} {OPEN_PORT} 5000 100", 502)
    assert_scan_is_stopped(agent, guest, SCAN)
    report = json.loads(bystander.stop())
    assert report["opened"] > 0 == report["lost"] + report["refused"], report

    host.inner_qemu.stop("KILL")
    host.start_inner()
    host.run("systemctl restart xfilter")
    wait_for(lambda: agent.vm()["kernel"], "the guest to be read", 120, 1)
    assert_scan_is_stopped(agent, guest, SCAN)

    agent.add_rule("deny vm web uid 666")
    assert [opens(guest, 501), opens(guest, 666), opens(guest, 501, HOST6)] == [True, False, False]
    assert agent.counters()["released"] > 0
    host.run("""ovn-nbctl --wait=hv qos-add net from-lport 2002 'inport == "vm"' rate=8 burst=80""")
    host.assert_rate_is_limited()
