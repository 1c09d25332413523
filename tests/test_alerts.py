"""Where alerts go, and the metrics."""

import fcntl
import json
import os
import re
import socket
import urllib.error
import urllib.request

import pytest
from lab.api import request
from lab.kernels import output
from lab.paths import PROMTOOL, REPO
from lab.readers import metrics
from lab.receiver import Receiver
from lab.scans import assert_scan_is_stopped
from lab.waiting import wait_for

RULES = REPO / "dom0-agent/packaging/prometheus-alerts.yml"


def raise_alerts(agent, count=1):
    good = agent.config.read_text()
    agent.config.write_text("nonsense")
    for _ in range(count):
        assert request(agent, "POST", "/v1/config/reload")[0] == 400
    agent.config.write_text(good)


def lost(agent, name):
    return metrics(agent("metrics"))[f'xfilter_lost_events_total{{output="{name}"}}']


def test_a_webhook_is_tried_again_and_gets_each_alert_in_order(agent, tmp_path):
    file, secret = tmp_path / "Alerts.jsonl", tmp_path / "secret"
    secret.write_bytes(b"\xef\xbb\xbfBearer abc\r\n")
    with Receiver([503, 307, 200, 400]) as receiver:
        paths = f'file = "{file}"\nauthorization-file = "{secret}"'
        agent.configure(f'[alerts]\nwebhook = "{receiver.url}"\n{paths}')
        raise_alerts(agent, 3)
        wait_for(lambda: len(receiver.accepted()) >= 3, "the alerts")
    first, again = (headers for _, headers, _ in receiver.requests[:2])
    assert first["Idempotency-Key"] == again["Idempotency-Key"] == receiver.accepted()[0]["id"]
    assert first["Authorization"] == "Bearer abc"

    written = [json.loads(line) for line in file.read_text().splitlines()]
    assert [alert["kind"] for alert in written[:4]] == 3 * ["config-refused"] + ["output-failed"]
    # The second was refused for good.
    assert receiver.accepted()[:3] == [written[0], *written[2:4]] and lost(agent, "webhook") == 1
    assert written[0]["host"] == socket.gethostname()
    assert (
        "503" in written[3]["message"] and "T0k3n" not in file.read_text() + agent.log.read_text()
    )


def test_a_webhook_over_tls_needs_a_certificate_that_the_host_trusts(agent, tmp_path):
    with Receiver(certificate=tmp_path / "own.pem") as receiver:
        agent.configure(f'[alerts]\nwebhook = "{receiver.url}"')
        raise_alerts(agent)
        assert "certificate" in agent.await_event("output-failed")["message"]
        assert "cannot post alerts" in agent.attempt("doctor").stdout and not receiver.requests
        agent.environment["SSL_CERT_FILE"] = str(tmp_path / "own.pem")
        raise_alerts(agent.restart())
        wait_for(receiver.accepted, "the alert")


def test_receivers_that_hang_slow_no_verdict(agent, unprotected, tmp_path):
    agent.stop()
    log, pipe = agent.log, tmp_path / "log"
    for fifo in (pipe, tmp_path / "file"):
        os.mkfifo(fifo)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
    with Receiver() as receiver:
        receiver.ready.clear()
        agent.config.write_text(f'[alerts]\nwebhook = "{receiver.url}"\nfile = "{tmp_path}/file"')
        agent.log = pipe
        agent.start().log = log
        agent.protect(unprotected)
        raise_alerts(agent, 4200)
        assert lost(agent, "webhook") > 0 and lost(agent, "file") > 0
        assert_scan_is_stopped(agent, unprotected)
        assert agent.counters()["unattended"] == 0
        assert agent.stop() == 0
    os.close(reader)


def test_metrics_are_served_on_the_network_only_when_asked_for(agent):
    def fetch(path):
        with urllib.request.urlopen(f"http://127.0.0.1:9473{path}", timeout=30) as reply:
            return reply.read().decode()

    def listens():
        return f"pid={agent.process.pid}," in output("ss", "-Hlnptu")

    assert not listens()
    agent.configure('[metrics]\nlisten = "127.0.0.1:9473"')
    wait_for(listens, "the listener")
    with socket.create_connection(("127.0.0.1", 9473)):
        assert metrics(fetch("/metrics"))["xfilter_brake_engaged"] == 0
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch("/v1/rules")
    agent.configure('[metrics]\nlisten = "192.0.2.99:9473"')
    assert "cannot serve metrics" in agent.await_event("output-failed")["message"]
    assert not listens()


def test_the_example_alerts_are_valid_and_use_metrics_that_exist(member, native_vm):
    agent = member("a")
    native_vm(agent, "web")
    assert "SUCCESS" in output(PROMTOOL, "check", "rules", "--lint-fatal", RULES)
    exported = {name.split("{")[0] for name in metrics(agent("metrics"))}
    # A link's are there only while one runs, and have their own test.
    assert set() < set(re.findall(r"xfilter_(?!link_)\w+", RULES.read_text())) <= exported
