"""Channels in header fields are reported with their sender, and scrubbing closes them."""

import csv
import io
import json
import socket
import subprocess

import pytest
from lab.attacks import assert_nothing_more_arrives, bystanders, only_incident
from lab.cases import one_quick
from lab.channels import CHANNELS, SECRET, decoded, watch_fields
from lab.network import HOST, HOST6, OPEN_PORT
from lab.waiting import wait_for


@pytest.mark.matrix
@pytest.mark.parametrize("field", one_quick(*CHANNELS))
def test_a_channel_is_reported_with_its_sender(agent, guest, network, field):
    channel = CHANNELS[field]
    with bystanders(guest, channel.uid, channel.host):
        watch_fields(agent)
        sender = guest.spawn(channel.command(10_000, 5000), channel.uid)
        alert = agent.await_event("attack-confirmed")
        wait_for(lambda: SECRET in decoded(network, field), "the secret, as nothing is blocked")
    assert (alert["detector"], alert["field"], alert["ip"]) == ("covert", field, channel.host)
    assert (alert["sender"]["pid"], alert["sender"]["uid"]) == (sender.pid, channel.uid)
    assert alert["alert"] and agent.rules() == []
    assert only_incident(agent, "covert")["field"] == field


@pytest.mark.slow
def test_a_channel_with_one_hping3_for_each_packet_is_traced_to_its_user(agent, guest):
    guest.provide("hping3")
    watch_fields(agent)
    send = f"hping3 -n -q -c 1 -S -p {OPEN_PORT} --ttl $((100 + n % 2 * 100)) {HOST}"
    guest.spawn(f"sh -c 'for n in $(seq 500); do {send}; done'")
    alert = agent.await_event("attack-confirmed", timeout=120)
    assert (alert["ip"], alert["sender"]["pid"], alert["sender"]["uid"]) == (HOST, None, 0)


@pytest.mark.slow
def test_a_channel_is_blocked_if_the_policy_says_so(agent, guest, network):
    watch_fields(agent, 'covert.action = "block"')
    channel = CHANNELS["ipv4-ttl"]
    with bystanders(guest, 501, channel.host):
        sender = guest.spawn(channel.command(10_000, 5000), 501)
        rule = agent.await_rule()
        assert (rule["pid"], rule["ip"], rule["port"]) == (sender.pid, channel.host, OPEN_PORT)
        assert_nothing_more_arrives(
            agent, network, lambda packet: packet.proto == socket.IPPROTO_UDP
        )
    only_incident(agent, "covert")


def test_scrubbing_closes_every_channel_and_tcp_still_works(agent, guest, network):
    def send_all():
        network.forget()
        for channel in CHANNELS.values():
            guest.run(channel.command(0, 8 * len(SECRET)), channel.uid)
        last = CHANNELS["tcp-reserved"]
        wait_for(lambda: len(last.packets(network)) == 8 * len(SECRET), "the last packet")
        return {field for field in CHANNELS if SECRET in decoded(network, field)}

    def checksum_errors():
        with network.at_target():
            text = subprocess.check_output(
                ["nstat", "-asz", "*InCsumErrors", "*HdrErrors"], text=True
            )
        return sum(int(line.split()[1]) for line in text.splitlines()[1:])

    assert send_all() == set(CHANNELS)
    errors = checksum_errors()
    agent.configure('[policy]\nscrub = "on"')
    # The host then finishes offloaded checksums, and the target checks them all.
    subprocess.run(["ethtool", "-K", "uplink0", "tx", "off"], check=True, capture_output=True)
    guest.run("sysctl -w net.ipv4.tcp_ecn=1; ip neigh flush all")
    try:
        assert send_all() == set()
        for held in False, True:
            if held:
                agent.add_rule("deny vm web uid 999")
            for host in HOST, HOST6:
                total = network.bytes_received + 500_000
                guest.run(f"stream tcp {host} {OPEN_PORT} 50000 10 0", 501)
                wait_for(lambda total=total: network.bytes_received >= total, "the whole transfer")
    finally:
        guest.run("sysctl -w net.ipv4.tcp_ecn=2")
        subprocess.run(["ethtool", "-K", "uplink0", "tx", "on"], check=True, capture_output=True)
    sent = [it for it in network.seen() if it.dst in (HOST, HOST6)]
    fields = {
        (it.traffic_class, it.hops, it.flow_label, it.tcp_reserved, it.tcp_flags >> 6)
        for it in sent
    }
    assert fields == {(0, 64, 0, 0, 0)}
    assert checksum_errors() == errors

    agent("pause")
    assert send_all() == set(CHANNELS)


def test_the_histogram_counts_what_the_guest_sent_and_its_baseline_is_kept(agent, guest, network):
    assert "add it to covert.fields" in agent.attempt("histogram", "web", "ipv4-ttl").stderr
    assert agent.attempt("histogram", "web", "ttl").returncode == 2
    agent.configure('[policy]\ncovert = { fields = "all", bins = 512 }')
    assert not agent.json("histogram", "web", "IPv6_Flow_Label")["baseline"]["is_learnt"]
    guest.run(CHANNELS["ipv4-ttl"].command(0, 200), 501)
    arrived = [it.hops for it in network.seen() if it.proto == socket.IPPROTO_UDP]

    rows = list(csv.DictReader(io.StringIO(agent("histogram", "web", "ipv4-ttl", "--csv"))))
    assert len(rows) == 256 and len(arrived) == 200
    assert (rows[65]["first"], int(rows[65]["packets"])) == ("65", arrived.count(65))
    drawn = next(it for it in agent("histogram", "web", "ipv4-ttl").splitlines() if it[:3] == "65 ")
    assert drawn.split()[1] == str(arrived.count(65)) and "█" in drawn
    ids = agent.json("histogram", "web", "ipv4-id")
    assert (len(ids["bins"]), ids["bins"][-1]["last"]) == (512, 65_535) and ids["packets"] >= 200

    def learnt():
        return agent.json("histogram", "web", "ipv4-ttl")["bins"][65]["baseline"]

    agent.restart()
    assert learnt() == arrived.count(65)
    (stored,) = (agent.state_dir / "baselines").iterdir()
    assert json.loads(stored.read_text())["format"] == 1
    agent("vm", "forget", "web")
    assert learnt() == 0

    agent.stop()
    stored.write_text("{")
    assert "learnt anew" in agent.start().await_event("error")["message"]
    assert learnt() == 0 and stored.with_suffix(".unreadable").read_text() == "{"
