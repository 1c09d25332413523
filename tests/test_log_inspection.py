"""Logs about a guest's flows, which end in a rule against their sender."""

import contextlib
import json
import subprocess

import pytest
from lab import suricata
from lab.network import HOST, OPEN_PORT
from lab.paths import NGINX, REPO
from lab.scans import opens
from lab.services import await_listener, running
from lab.waiting import wait_for

WEB_PORT = 8001
NGINX_CONFIGURATION = """
daemon off; master_process off; user root; pid {folder}/pid; error_log {folder}/errors info;
events {{}}
http {{
    client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
    uwsgi_temp_path {folder}; scgi_temp_path {folder};
    log_format flows '$remote_addr $remote_port $server_addr $server_port $status';
    access_log {folder}/access flows;
    server {{
        listen {port};
        location / {{ empty_gif; }}
        location /admin {{ return 403; }}
    }}
}}
"""
FLOW = r"^<ADDR> <F-PORT/> <F-DST>\S+</F-DST> <F-DST_PORT>\d+</F-DST_PORT> 403$"
EMPTY_CONNECTION = "client closed connection while waiting for request, client: <ADDR>,"


@contextlib.contextmanager
def nginx(network, folder):
    (folder / "conf").write_text(NGINX_CONFIGURATION.format(folder=folder, port=WEB_PORT))
    with running(network.at_target, f"{NGINX} -e stderr -c {folder}/conf"):
        await_listener(network.at_target, WEB_PORT)
        yield


def inspect(agent, log, patterns, more=""):
    agent.configure(f'[jail.web]\nfile = "{log}"\naction = "inspect"\n{patterns}\n{more}')


def fetching(guest, path, uid):
    """One process, with a connection for each request."""
    url = f"http://{HOST}:{WEB_PORT}/{path}[1-2000]"
    flags = "-sS -m 5 --rate 10/s -H Connection:close -o /dev/null -w '%{http_code}\\n'"
    return guest.spawn(f"curl {flags} '{url}'", uid)


def test_lines_about_flows_end_in_a_rule_against_their_process(agent, guest, network, tmp_path):
    guest.provide("curl")
    with nginx(network, tmp_path):
        inspect(agent, tmp_path / "access", f"failregex = '{FLOW}'")
        # The same user, talking to the same port.
        bystander = guest.spawn(f"client {HOST} {WEB_PORT} 5000 20", 501)
        attacker = fetching(guest, "admin", 501)
        rule = agent.await_rule()
        assert (rule["pid"], rule["ip"], rule["port"]) == (attacker.pid, HOST, WEB_PORT)
        agent.await_rule(lambda later: later["hits"])
        refused = (tmp_path / "access").read_text().count(" 403")
        agent.await_rule(lambda later: later["hits"] > rule["hits"] + 2)
        assert (tmp_path / "access").read_text().count(" 403") == refused
        report = json.loads(bystander.stop())
    assert report["opened"] > 10 and report["lost"] == report["refused"] == 0
    (incident,) = agent.json("incident", "list")
    assert (incident["detector"], incident["pid"]) == ("log", attacker.pid)
    assert agent.await_event("jail-inspects")["jail"] == "web"


def test_lines_without_a_port_convict_only_a_sole_sender(agent, guest, network, tmp_path):
    with nginx(network, tmp_path):
        destination = f'destination = "{HOST} port {WEB_PORT} proto tcp"'
        more = f'{destination}\n[policy]\nlog.within = "4s"'
        inspect(agent, tmp_path / "errors", f"failregex = '{EMPTY_CONNECTION}'", more)
        first = guest.spawn(f"client {HOST} {WEB_PORT} 5000 20", 501)
        second = guest.spawn(f"client {HOST} {WEB_PORT} 5000 20", 502)
        assert "several senders fit" in agent.await_event("attack-unconfirmed")["message"]
        assert agent.rules() == []
        assert json.loads(second.stop())["lost"] == 0
        first.stop()
        agent.restart()
        errors = tmp_path / "errors"
        line = next(it for it in errors.read_text().splitlines(True) if "client closed" in it)

        def is_inspected():
            assert opens(guest, 502)
            with errors.open("a") as log:
                log.write(line)
            return agent.vm()["phase"] == "inspection"

        # The inquiry opens first. A socket that it found closed would tell only its user.
        wait_for(is_inspected, "the inquiry")
        sole = guest.spawn(f"client {HOST} {WEB_PORT} 5000 20", 501)
        assert agent.await_rule()["pid"] == sole.pid


def test_a_line_may_name_the_vm_itself(agent, guest, tmp_path):
    log = tmp_path / "log"
    log.touch()
    inspect(agent, log, r"failregex = '^<F-VM>\S+</F-VM> port <F-PORT/>$'", "maxretry = 1")
    sender = guest.spawn(f"stream tcp {HOST} {OPEN_PORT} 100 100000 50", 501)
    sent = wait_for(lambda: [it for it in guest.network.seen() if it.dst == HOST], "traffic")
    port = sent[-1].src_port
    log.write_text(f"other port {port}\nweb port {port}\n")
    rule = agent.await_rule()
    assert (rule["pid"], rule["ip"], rule["port"]) == (sender.pid, HOST, OPEN_PORT)
    assert agent.json("jail", "list")[0]["undelivered"] == 1


@pytest.mark.slow
def test_a_suricata_alert_ends_in_a_rule_against_its_process(agent, guest, network, tmp_path):
    (tmp_path / "rules").write_text(
        'alert udp any any -> any any (msg:"a \\"test\\""; dsize:666; priority:1; sid:7;)\n'
    )
    (tmp_path / "yaml").write_text(
        "%YAML 1.1\n---\nstream: {checksum-validation: no}\n"
        "outputs: [{eve-log: {enabled: yes, filename: eve.json, types: [alert, flow]}}]\n"
    )
    shipped = REPO / "dom0-agent/packaging/filters/suricata.conf"
    inspect(agent, tmp_path / "eve.json", f'filter = "{shipped}[signature=7]"')
    files = f"-c {tmp_path}/yaml -S {tmp_path}/rules -l {tmp_path}"
    command = f"{suricata.COMMAND} {files} --pcap=target0 -k none"
    with running(network.at_target, command, stdout=subprocess.DEVNULL):
        bystander = guest.spawn(f"stream udp {HOST} {OPEN_PORT} 100 100000 20", 501)
        attacker = guest.spawn(f"stream udp {HOST} {OPEN_PORT} 666 100000 50", 501)
        rule = agent.await_rule()
    assert (rule["pid"], rule["ip"], rule["port"]) == (attacker.pid, HOST, OPEN_PORT)
    agent.await_rule(lambda later: later["hits"])
    network.forget()
    wait_for(lambda: len(network.seen()) > 50, "the bystander's datagrams")
    assert {it.ip_bytes for it in network.seen() if it.dst == HOST} == {128}
    assert bystander.is_running()
