"""A link's configuration, commands and metrics, on this machine and with no ESP."""

import json
import re
import signal
import subprocess

import pytest
from lab.kernels import output
from lab.network import ip, links
from lab.paths import PROMTOOL, REPO
from lab.waiting import wait_for

pytestmark = pytest.mark.link
ENDS = 'local = "192.0.2.201"\npeer = "192.0.2.202"\n'
TABLE = f'[link.site]\n{ENDS}rate = "1Mbit"\npolicy = "on-demand"\nleak-budget = 0.6\n'


@pytest.fixture
def start(agent, network):
    agent.config.write_text(TABLE)
    processes = []

    def start():
        command = [agent.program, "link", "run", "site"]
        processes.append(subprocess.Popen(command, env=agent.environment, stderr=subprocess.PIPE))
        wait_for(lambda: "no-esp" in agent("link", "status"), "the link to start")
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
    subprocess.run(["ip", "link", "del", "site"], capture_output=True)


def test_an_unused_link_leaves_no_trace(agent):
    assert agent.json("link", "status") == [] and "_link_" not in agent("metrics")
    assert agent("link", "metrics") == "" and not (agent.run_dir / "links").exists()
    assert 'no link "../agent" runs here' in agent.attempt("link", "status", "../agent").stderr


def test_the_agent_exports_a_links_metrics_and_tells_of_its_death(agent, start):
    process = start()
    exported = agent("metrics")
    checked = subprocess.run(
        [PROMTOOL, "check", "metrics"], input=exported, text=True, capture_output=True
    )
    assert checked.returncode == 0, checked.stderr
    rules = (REPO / "dom0-agent/packaging/prometheus-alerts.yml").read_text()
    alerted = re.findall(r"xfilter_link_\w+", rules)
    assert alerted and all(f"\n{name}{{" in exported for name in alerted)
    bound = agent.json("link", "status", "site")["leak"]["bits_per_sec"]
    assert 0.55 < bound <= 0.6
    assert f'xfilter_link_leak_bound_per_second{{link="site"}} {bound}\n' in exported
    assert "running already" in agent.attempt("link", "run", "site").stderr
    for stop in signal.SIGSTOP, signal.SIGKILL:
        process.send_signal(stop)
        assert agent.json("link", "status", "site")["state"] == "dead"
    assert 'xfilter_link_up{link="site"} 0\n' in agent("metrics")


def test_the_device_and_its_routes_outlast_the_process_but_not_the_other_way_round(agent, start):
    process = start()
    ip("route add 203.0.113.0/24 dev site\n")
    process.terminate()
    assert process.wait() == 0 and agent.json("link", "status") == []
    assert "dev site" in output("ip", "route", "get", "203.0.113.1")
    process = start()
    ip("link del site\n")
    assert process.wait(timeout=10) == 1 and b"cannot read its device" in process.stderr.read()


def test_a_device_of_another_kind_is_left_alone(agent, network):
    agent.config.write_text(TABLE.replace("site", "lab0"))
    assert "cannot open its device" in agent.attempt("link", "run", "lab0").stderr
    assert agent.json("link", "status") == []


def test_a_table_as_users_type_it_is_the_same(agent):
    typed = '\ufeff[Link.site]\r\nLocal = " 192.0.2.201"\r\n\tPEER = "192.0.2.202"\r\n\r\n'
    typed += 'Rate = "1000 kbit/s"\r\nPolicy = "On-Demand"\r\nleak_budget = "0.6 bit/s"\r\n'
    found = []
    for text in TABLE, typed:
        agent.config.write_text(text, newline="")
        found.append(json.loads(agent("config", "check", "--json"))["links"])
    assert found[0] == found[1] and found[0]["site"]["bits_per_sec"] == 1_000_000


def test_a_bad_table_is_named_and_makes_nothing(agent, network):
    before = links()
    for old, new, cause in [
        ('"1Mbit"', '"1MB"', "link.site.rate: expected a rate"),
        ('"1Mbit"', '"100kbit"', "it makes 8 cells a second"),
        ("0.6", "nan", "link.site.leak-budget: expected bits a second"),
        ("leak-budget = 0.6", "", "needs a leak-budget"),
        ('policy = "on-demand"', "", 'it needs policy = "on-demand"'),
        ("192.0.2.202", "2001:db8::1", "one address is IPv4"),
        ("192.0.2.202", "0.0.0.0", "link.site.peer: expected the IP address"),
        ("0.6", '0.6\nmin-rate = "2Mbit"', "min-rate: it is above rate"),
        ("0.6", "0.6\nblur = 5", "link.site.blur: expected a time from 0 to 500ms"),
        ("0.6", "0.6\nport = 4500", "link.site.port: expected a whole number from 1 to 1023"),
        ("0.6", "0.6\ncolour = 5", "unknown field `colour`"),
    ]:
        agent.config.write_text(TABLE.replace(old, new))
        for command in ("config", "check"), ("link", "run", "site"):
            done = agent.attempt(*command)
            assert done.returncode == 1 and cause in done.stderr, done.stderr
    assert "there is no [link.other]" in agent.attempt("link", "run", "other").stderr
    assert links() == before
