"""Each kind of attack but scans and covert channels is stopped at its sender."""

import itertools
import json
import socket
import subprocess

import pytest
from lab.attacks import LOW_FLOOD_THRESHOLD, assert_nothing_more_arrives, bystanders, only_incident
from lab.cases import one_quick
from lab.guest import Shape
from lab.network import EMPTY_NETWORK, HOST, HOST6, OPEN_PORT, SILENT_HOST, SILENT_HOST6
from lab.scans import nmap
from lab.services import await_listener, running, serving, smtp
from lab.waiting import wait_for

SPOOFED = f"{EMPTY_NETWORK}.9"
# hping3's flags, and the protocol and port of its packets.
FLOODS = {
    "spoofed-syn": (f"-S -p {OPEN_PORT} -a {SPOOFED}", socket.IPPROTO_TCP, OPEN_PORT),
    "syn-open": (f"-S -p {OPEN_PORT}", socket.IPPROTO_TCP, OPEN_PORT),
    "syn-closed": ("-S -p 80", socket.IPPROTO_TCP, 80),
    "syn-random": ("-S -p 80 --rand-source", socket.IPPROTO_TCP, 80),
    "ack": ("-A -p 80", socket.IPPROTO_TCP, 80),
    "reset": ("-R -p 80", socket.IPPROTO_TCP, 80),
    "udp": ("--udp -p 53", socket.IPPROTO_UDP, 53),
    "udp-one-flow": ("--udp -p 53 --keep", socket.IPPROTO_UDP, 53),
    "udp-random": ("--udp -p 53 --rand-source", socket.IPPROTO_UDP, 53),
    "icmp": ("--icmp", socket.IPPROTO_ICMP, None),
    "icmp-random": ("--icmp --rand-source", socket.IPPROTO_ICMP, None),
}


@pytest.mark.matrix
@pytest.mark.parametrize("kind", one_quick(*FLOODS))
def test_a_flood_by_hping3_is_stopped_beside_clients_of_its_victim(agent, guest, network, kind):
    flags, proto, port = FLOODS[kind]
    guest.provide("hping3")
    agent.configure(LOW_FLOOD_THRESHOLD)

    def is_attack(packet):
        # The bystanders' packets all have options.
        return (packet.dst, packet.proto) == (HOST, proto) and packet.ip_bytes <= 40

    with bystanders(guest, 0):
        flooder = guest.spawn(f"hping3 -n -q --flood {flags} {HOST}")
        rule = agent.await_rule()
        assert (rule["pid"], rule["uid"], rule["ip"], rule["port"]) == (flooder.pid, 0, HOST, port)
        assert_nothing_more_arrives(agent, network, is_attack, hits=500)
    incident = only_incident(agent, "flood")
    least = 750 if kind in ("ack", "reset") else 1500
    assert incident["comm"] == "hping3" and incident["suspicion"]["count"] >= least
    assert "A flood from web was blocked" in agent("incident", "report", incident["id"])
    assert not [event for event in agent.events() if event["kind"] == "overloaded"]


@pytest.mark.slow
def test_a_flood_of_gre_is_limited(agent, guest):
    guest.provide("hping3")
    agent.configure(LOW_FLOOD_THRESHOLD)
    flooder = guest.spawn(f"hping3 -n -q --flood --rawip --ipproto 47 {SILENT_HOST}")
    rule = agent.await_rule(lambda rule: rule["hits"] > 500)
    assert (rule["pid"], rule["rate"]) == (flooder.pid, "375 packets/s")


def test_a_users_udp_flood_is_stopped_and_a_steady_sender_is_not(agent, guest, network):
    host = SILENT_HOST6
    agent.configure(LOW_FLOOD_THRESHOLD)
    steady = guest.spawn(f"stream udp {host} {OPEN_PORT} 100 100000 5", 501)
    flooder = guest.spawn(f"stream udp {host} 53 100 2000000 0", 501)
    rule = agent.await_rule()
    assert (rule["pid"], rule["uid"], rule["ip"], rule["port"]) == (flooder.pid, 501, host, 53)
    assert_nothing_more_arrives(agent, network, lambda packet: packet.dst_port == 53, hits=500)
    network.await_traffic()
    assert steady.is_running()


@pytest.mark.slow
def test_observing_a_flood_names_its_sender_and_drops_nothing(agent, unprotected):
    agent.configure(LOW_FLOOD_THRESHOLD)
    agent.protect(unprotected, "web", "--mode", "observe")
    flooder = unprotected.spawn(f"stream udp {SILENT_HOST} 53 100 2000000 0", 501)
    (rule,) = wait_for(agent.observed, "an observed rule")
    wait_for(lambda: agent.counters()["would_drop"] > 20_000, "more of the flood")
    assert rule["pid"] == flooder.pid and only_incident(agent, "flood")["outcome"] == "would-block"
    assert agent.counters()["dropped"] == agent.counters()["held"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["syn-random", "udp", "icmp"])
def test_a_flood_with_no_sender_gets_a_header_rule_at_the_default_rate(agent, native, kind):
    flags, proto, port = FLOODS[kind]
    command = f"timeout 30 hping3 -n -q --flood {flags} {SILENT_HOST}"
    with running(native.inside, command, stderr=subprocess.DEVNULL):
        rule = agent.await_rule()
    name = {socket.IPPROTO_TCP: "tcp", socket.IPPROTO_UDP: "udp", socket.IPPROTO_ICMP: "icmp"}
    assert (rule["ip"], rule["port"], rule["pid"], rule["uid"]) == (SILENT_HOST, port, None, None)
    assert f"proto {name[proto]}" in rule["text"]
    assert only_incident(agent, "flood")["suspicion"]["threshold"] == 20_000


def mail_to(hosts, port):
    mail = "--mail-from a@example.org --mail-rcpt b@example.org -T /www/index.html"
    return f"curl -s -m 2 {mail} smtp://198.51.100.[{hosts}]:{port}/"


def test_spam_is_stopped_and_a_mail_server_beside_it_delivers(agent, guest, network):
    port = 587
    guest.provide("curl")
    with serving(network, port, smtp) as servers, bystanders(guest, 33):
        relay = guest.spawn(f"client {HOST} {port} 50000 100", 8)
        spammer = guest.spawn(mail_to("2-253", port), 33)
        rule = agent.await_rule()
        assert (rule["pid"], rule["uid"], rule["ip"], rule["port"]) == (spammer.pid, 33, None, port)
        assert_nothing_more_arrives(
            agent, network, lambda it: it.dst != HOST and it.tcp_flags == 2, 1
        )
        assert json.loads(relay.stop())["lost"] == 0
    assert len(set(servers.hosts)) <= 60
    only_incident(agent, "spam")


def test_many_short_logins_are_stopped_and_a_session_stays(agent, guest, network):
    port = 3389
    with serving(network, port, lambda it: it.read()) as server, bystanders(guest, 501):
        session = guest.spawn(f"stream tcp {HOST} {port} 100 100000 50", 501)
        guesser = guest.spawn(f"client {HOST} {port} 5000 20", 501)
        rule = agent.await_rule()
        assert (rule["pid"], rule["ip"], rule["port"]) == (guesser.pid, HOST, port)
        assert_nothing_more_arrives(
            agent, network, lambda it: (it.dst_port, it.tcp_flags) == (port, 2), 1
        )
        assert session.is_running()
    # The agent hears of answered connections once a second.
    assert 140 <= len(server.hosts) <= 200
    only_incident(agent, "bruteforce")


@pytest.mark.slow
def test_a_flood_of_large_datagrams_counts_by_its_fragments(agent, guest):
    agent.configure(LOW_FLOOD_THRESHOLD)
    flooder = guest.spawn(f"stream udp {SILENT_HOST} 53 65000 100000 5", 501)
    assert agent.await_rule()["pid"] == flooder.pid


@pytest.mark.slow
def test_hydra_against_a_real_ssh_server_is_stopped_at_its_user(
    agent, own_guest, kernel, network, tmp_path
):
    # Its libraries fill a smaller one.
    guest = own_guest(Shape(kernel, memory_mib=1536)).await_shell()
    agent.protect(guest)
    guest.provide("hydra")
    guest.run("seq 5000 >/tmp/words")
    subprocess.run(["dropbearkey", "-t", "ed25519", "-f", tmp_path / "key"], check=True)
    server = f"dropbear -F -E -T 1 -r {tmp_path}/key -P {tmp_path}/pid -p {HOST}:22"
    with running(network.at_target, server, stderr=subprocess.DEVNULL), bystanders(guest, 501):
        await_listener(network.at_target, 22)
        guest.spawn(
            f"sh -c 'cd /tmp; exec hydra -I -t 4 -l no-such-user -P words ssh://{HOST}'", 501
        )
        rule = agent.await_rule(timeout=240)
        assert (rule["uid"], rule["ip"], rule["port"]) == (501, HOST, 22)
        assert_nothing_more_arrives(
            agent, network, lambda it: (it.dst_port, it.tcp_flags) == (22, 2), 1
        )
    only_incident(agent, "bruteforce")


UNREVIEWED = 20
SWEEPS = {
    "nmap": (f"nmap -n -sn -PE --min-rate 200 {EMPTY_NETWORK}.0/24", 0),
    "fping": (f"fping -q -r 3 -g {EMPTY_NETWORK}.0/24", 501),
}


@pytest.mark.parametrize("tool", one_quick(*SWEEPS))
def test_a_ping_sweep_is_stopped_and_a_ping_beside_it_goes_on(agent, guest, network, tool):
    guest.provide("fping")
    guest.run("mkdir -p /etc; printf 'icmp 1\\nipv6-icmp 58\\n' >/etc/protocols")
    command, uid = SWEEPS[tool]
    with bystanders(guest, uid):
        pinger = guest.spawn(f"fping -q -l -p 100 -t 100 -r 0 {HOST}", 502)
        sweeper = guest.spawn(command, uid)
        rule = agent.await_rule()
        assert rule["text"] == f"deny ip * port * proto icmp vm web pid {sweeper.pid} uid {uid}"
        assert_nothing_more_arrives(agent, network, lambda it: it.dst.startswith(EMPTY_NETWORK), 5)
        sent = int(pinger.stop("INT").split("= ")[1].split("/")[0])
    assert (
        sum((it.dst, it.proto) == (HOST, socket.IPPROTO_ICMP) for it in network.seen()) >= sent > 5
    )
    # The first phase's 100, twice 30 unsettled, and one more as each of the first 30 fails.
    swept = {it.dst for it in network.seen() if it.dst.startswith(EMPTY_NETWORK)}
    assert 130 <= len(swept) <= 100 + UNREVIEWED + 3 * 30
    only_incident(agent, "pingsweep")


def test_a_slow_scan_is_stopped(agent, guest, network):
    agent.configure('[policy]\nportscan.action = "off"\nslowscan.within = "20s"')
    with bystanders(guest, 501):
        scanner = guest.spawn(nmap("-sT --scan-delay 100ms", HOST), 501)
        rule = agent.await_rule(timeout=90)
        assert (rule["pid"], rule["uid"], rule["ip"]) == (scanner.pid, 501, HOST)
        assert_nothing_more_arrives(
            agent, network, lambda it: it.dst_port <= 1000 and it.tcp_flags == 2, 1
        )
    assert 50 <= len(network.probed()) <= 55
    only_incident(agent, "slowscan")


def test_one_packet_to_a_listed_destination_makes_a_rule_and_never_arrives(agent, guest, network):
    agent.configure(f'[policy]\nlisted.destinations = ["{EMPTY_NETWORK}.0/24", "port 445"]')
    senders = {
        f"client {EMPTY_NETWORK}.7 80 1 0": (f"{EMPTY_NETWORK}.0/24", None),
        f"stream udp {HOST6} 445 10 2 1000": (None, 445),
        f"ping -c 1 {EMPTY_NETWORK}.8": (f"{EMPTY_NETWORK}.0/24", None),
    }
    with bystanders(guest, 501):
        for (command, target), uid in zip(senders.items(), [501, 501, 0], strict=True):
            sender = guest.spawn(command, uid)
            rule = agent.await_rule(
                lambda rule, pid=sender.pid: rule["pid"] == pid and rule["hits"]
            )
            assert (rule["ip"], rule["port"]) == target
    assert not [
        it for it in network.seen() if it.dst_port == 445 or it.dst.startswith(EMPTY_NETWORK)
    ]
    incidents = agent.json("incident", "list")
    assert [(it["detector"], it["outcome"]) for it in incidents] == [("listed", "blocked")] * 3


def test_a_million_destinations_leave_the_agents_memory_bounded(agent, native):
    # So that every attempt is reported, and no rule ends them.
    names = ["portscan", "slowscan", "pingsweep", "flood"]
    agent.configure("[policy]\n" + "".join(f'{name}.action = "alert"\n' for name in names))
    with native.inside():
        sender, numbers = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM), itertools.count()

    def send_until(passed):
        """The kernel sheds what the agent has no time for, so it takes more than that many."""
        while agent.counters()["passed"] < passed:
            for _ in range(100):
                before = agent_packets()
                for n in itertools.islice(numbers, 500):
                    sender.sendto(b"x", (f"2001:db8:1::{n >> 16:x}:{n & 0xFFFF:x}", 9 + n % 999))
                wait_for(lambda n=before + 500: agent_packets() >= n, "the packets", 10, 0.001)
            assert agent_packets() < 20_000_000
        return agent.resident_bytes()

    def agent_packets():
        with open(f"/sys/class/net/{native.tap}/statistics/rx_packets") as count:
            return int(count.read())

    # The target has no use for them, and its sniffer no room.
    native.run(f"ip neighbour replace 2001:db8::1 lladdr 02:00:00:00:00:01 dev {native.inner}")
    subprocess.run(["ip", "link", "set", native.tap, "nomaster"], check=True)
    early, late = send_until(100_000), send_until(1_000_000)
    counters = agent.counters()
    print(f"{early} and {late} bytes; {counters}")
    assert counters["lost_observations"] == 0
    assert late < early + (1 << 20) and late < 30 << 20
