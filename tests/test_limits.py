"""Limits that an operator adds, on real traffic."""

import json
import time

import pytest
from lab.cases import one_quick
from lab.network import HOST, HOST6, OPEN_PORT
from lab.waiting import wait_for


def datagrams(network, host):
    return [it for it in network.seen() if (it.dst, it.dst_port) == (host, OPEN_PORT)]


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["probe", "tables"])
@pytest.mark.parametrize(
    "selector", ["exe /tmp/limited", *one_quick("uid 501", "comm limited", "ancestor {parent}")]
)
def test_a_limit_on_flows_holds_its_sender_and_nobody_else(agent, unprotected, method, selector):
    agent.restart("--lookup", method).protect(guest := unprotected)
    guest.run("cp /opt/client /tmp/limited; rm -f /tmp/go")
    wait = "until [ -e /tmp/go ]; do sleep 0.1; done"
    parent = guest.spawn(f"sh -c '{wait}; /tmp/limited {HOST} {OPEN_PORT} 7 0; :'", 501)
    agent.add_rule(
        f"limit 5 flows/h port 1,{OPEN_PORT} vm web {selector.format(parent=parent.pid)}"
    )
    guest.run("touch /tmp/go")
    assert json.loads(parent.wait()) == {"opened": 5, "refused": 0, "lost": 2}
    assert json.loads(guest.run(f"client {HOST} {OPEN_PORT} 50 0", 502))["opened"] == 50
    assert agent.counters()["limited"] == agent.counters()["dropped"] >= 2


@pytest.mark.parametrize("method", one_quick("probe", "tables"))
@pytest.mark.parametrize("rate", ["400 kbit/s", *one_quick("50 packets/s")])
def test_a_limit_on_a_stream_lets_its_rate_through(agent, unprotected, network, method, rate):
    agent.restart("--lookup", method).protect(guest := unprotected)
    agent.add_rule(f"limit {rate} ip {HOST},{HOST6} vm web uid 501")
    start = time.monotonic()
    # Each is 1,000 bytes with its headers.
    limited = guest.spawn(f"stream udp {HOST} {OPEN_PORT} 972 100000 2", 501)
    guest.run(f"stream udp {HOST6} {OPEN_PORT} 972 500 2", 502)
    wait_for(lambda: len(datagrams(network, HOST)) > 100, "two seconds' worth")
    limited.stop()
    assert len(datagrams(network, HOST)) <= 50 * (time.monotonic() - start + 0.1) + 1
    assert len(datagrams(network, HOST6)) == 500
    wait_for(lambda: agent.rules()[0]["hits"] > 50, "the rest to be counted")


def test_a_limit_is_explained_exported_observed_and_kept_without_the_agent(agent, guest):
    rule = agent.add_rule("limit 3 flows/h vm web uid 501")
    explained = agent.json("explain", "web", f"{HOST}:{OPEN_PORT}", "--uid", "501")
    assert explained["verdict"] == "limit"
    exported = agent("rule", "export")
    looser = agent.attempt("rule", "add", "--dry-run", "limit 9 flows/h vm web uid 501")
    assert f"rule {rule} is tighter" in looser.stderr
    agent("rule", "del", rule)
    agent("rule", "import", "-", input=exported)
    assert [it["rate"] for it in agent.rules()] == ["3 flows/h"]

    def opened(count):
        return json.loads(guest.run(f"client {HOST} {OPEN_PORT} {count} 0", 501))["opened"]

    agent.stop()
    assert opened(4) == 3
    agent.start()("vm", "protect", "web", "--mode", "observe")
    assert opened(20) == 20 and agent.counters()["would_drop"] >= 17
