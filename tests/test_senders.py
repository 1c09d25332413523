"""What each kind of sender resolves to. docs/senders.md has the same table."""

import json
import socket
import struct
import time

import pytest
from lab import churn
from lab.cases import one_quick
from lab.guest import Shape
from lab.network import HOST, OPEN_PORT, SILENT_HOST, SILENT_HOST6
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for

pytestmark = pytest.mark.matrix

PORT = 5000
MAPPED = f"::ffff:{SILENT_HOST}"


@pytest.fixture(params=["probe", *one_quick("tables", "traversal")])
def method(request):
    return request.param


def watch(agent, guest, method):
    """Has every flow looked up and logged, under a rule that any process could match."""
    agent.restart("--log-senders", "--lookup", method).protect(guest)
    agent.add_rule("deny vm web comm nobody")
    return guest


@pytest.fixture
def watched(agent, unprotected, method):
    return watch(agent, unprotected, method)


def send(guest, kind, uid, host=SILENT_HOST, port=PORT, prefix=""):
    """Returns the pid that the guest says should be named."""
    job = guest.spawn(f"{prefix} senders {kind} {host} {port}", uid)
    return json.loads(wait_for(job.output, f"the sender of kind {kind}"))["pid"]


def first_lookup(agent, port=PORT):
    def found():
        return next(
            (s for s in agent.senders() if s["dst_port"] == port or s["proto"] == "icmp"), None
        )

    return wait_for(found, "a lookup")


def gone(method):
    """Only the probe sees a socket that is closed by the time of the lookup."""
    return ("user", None, 501) if method == "probe" else ("unknown", None, None)


def who(sender):
    return sender["kind"], sender.get("pid"), sender.get("uid")


@pytest.mark.parametrize(
    ("kind", "host", "uid", "result"),
    [
        ("tcp", SILENT_HOST, 501, "process"),
        ("tcp", SILENT_HOST6, 501, "process"),
        ("tcp", MAPPED, 501, "process"),
        ("udp", SILENT_HOST, 501, "process"),
        ("udp", SILENT_HOST6, 501, "process"),
        ("udp", MAPPED, 501, "process"),
        ("connected_udp", SILENT_HOST, 501, "process"),
        ("ping", SILENT_HOST, 501, "process"),
        ("ping", SILENT_HOST6, 501, "process"),
        ("thread", SILENT_HOST, 501, "process"),
        ("thread_with_own_table", SILENT_HOST, 501, "process"),
        ("exited_leader", SILENT_HOST, 501, "process"),
        ("forked", SILENT_HOST, 501, "process"),
        ("shared_table", SILENT_HOST, 501, "process"),
        ("inherited", SILENT_HOST, 501, "process"),
        ("passed", SILENT_HOST, 501, "process"),
        ("reuseport", SILENT_HOST, 501, "process"),
        ("busy_reuseport", SILENT_HOST, 501, "user"),
        ("io_uring", SILENT_HOST, 501, "process"),
        ("io_uring_fixed", SILENT_HOST, 501, "user"),
        ("raw", SILENT_HOST, 0, "process"),
        ("packet", SILENT_HOST, 0, "process"),
    ],
)
def test_sender_is_resolved(agent, watched, method, kind, host, uid, result):
    result = "process" if (method, kind) == ("probe", "busy_reuseport") else result
    pid = send(watched, kind, uid, host)
    assert who(first_lookup(agent)) == (result, pid if result == "process" else None, uid)
    assert (agent.counters()["probed_lookups"] > 0) == (method == "probe")


@pytest.mark.kernels_except("5.10")
@pytest.mark.kernels_except("modular")
@pytest.mark.kernels_except("exports")
@pytest.mark.parametrize("host", [SILENT_HOST, SILENT_HOST6])
def test_mptcp_is_resolved(agent, watched, host):
    pid = send(watched, "mptcp", 501, host)
    assert who(first_lookup(agent)) == ("process", pid, 501)


@pytest.mark.parametrize("kind", ["tcp", "udp", "forked", "io_uring_fixed"])
def test_the_optimized_traversal_skips_only_bystanders(agent, unprotected, network, kind):
    agent.restart("--log-senders", "--lookup", "traversal").protect(unprotected)
    agent.add_rule("deny vm web uid 501")
    send(unprotected, kind, 501)
    send(unprotected, kind, 502, port=PORT + 1)
    assert (first_lookup(agent).get("uid"), first_lookup(agent, PORT + 1)["kind"]) == (501, "other")
    assert wait_for(network.probed, "the bystander's packet") == {(SILENT_HOST, PORT + 1)}


@pytest.mark.slow
def test_without_the_optimized_traversal_bystanders_are_named_too(agent, unprotected):
    agent.restart("--log-senders", "--lookup", "traversal", "--without", "optimized-traversal")
    agent.protect(unprotected)
    agent.add_rule("deny vm web uid 501")
    pid = send(unprotected, "tcp", 502)
    assert who(first_lookup(agent)) == ("process", pid, 502)


def test_the_uid_is_the_holders_and_not_the_creators(agent, watched):
    pid = send(watched, "setuid_later", 0)
    assert who(first_lookup(agent)) == ("process", pid, 501)


def test_pid_1_gives_way_to_the_service_that_it_handed_a_socket(agent, watched):
    watched.run("#hold")
    pid = send(watched, "from_init", 501)
    sender = first_lookup(agent)
    watched.run("#drop")
    assert who(sender) == ("process", pid, 501)


@pytest.mark.parametrize("successor", [None, "idle_udp_server", "restless_raw_holder"])
def test_a_sender_that_is_gone_is_its_user_or_unknown_whoever_comes_after(
    agent, watched, method, successor
):
    with agent.stopped():
        watched.run(f"senders gone {SILENT_HOST} {PORT}", 501)
        if successor:
            send(watched, successor, 0)
        time.sleep(0.1)
    assert who(first_lookup(agent)) == gone(method)


def test_a_crowd_of_idle_sockets_is_not_blamed_for_one_that_is_gone(agent, watched, method):
    send(watched, "idle_crowd", 501)
    # Until it counts as idle.
    time.sleep(2.2)
    with agent.stopped():
        watched.run(f"senders gone {SILENT_HOST} {PORT}", 501)
    lookup = first_lookup(agent)
    assert who(lookup) == gone(method)
    assert method == "probe" or lookup["reason"] == "no single process fits"


def test_a_user_cannot_send_in_the_name_of_anothers_socket(agent, watched, method):
    send(watched, "busy_udp_server", 53, watched.address)
    pid = send(watched, "borrowed_source", 501, prefix=f"env SOURCE={watched.address}")
    expected = ("process", pid, 501) if method == "probe" else ("unknown", None, None)
    assert who(first_lookup(agent)) == expected


def test_a_socket_that_outlives_its_process_is_its_users(agent, watched, network):
    watched.run("mkdir -p /sys/fs/cgroup/job")
    join = "echo $$ >/sys/fs/cgroup/job/cgroup.procs"
    stream = watched.spawn(f"sh -c '{join}; exec as 501 stream tcp {HOST} {OPEN_PORT} 100 9999 5'")
    wait_for(lambda: network.bytes_received, "traffic")
    rule = agent.add_rule(f"deny vm web port {OPEN_PORT}")
    stream.stop("KILL")
    agent("rule", "del", rule)
    sender = wait_for(
        lambda: [s for s in agent.senders() if s["kind"] == "user"], "a retransmission"
    )
    assert (sender[0]["uid"], sender[0]["cgroup"]) == (501, "/job")


@pytest.mark.parametrize("scan", ["-sS -g 80", "-sU -g 5353 --min-rate 200", "-sS --send-eth"])
@pytest.mark.slow
def test_a_raw_scan_is_not_blamed_on_servers_sniffers_or_dhcp_clients(agent, watched, method, scan):
    watched.install("tcpdump", "tcpdump")
    watched.run("mkdir -p /etc; echo root:x:0:0::/:/bin/sh >/etc/passwd")
    watched.spawn("httpd -f -p 80 -h /www")
    send(watched, "idle_udp_server", 53)
    sniffer = watched.spawn("tcpdump -Z root -n -i eth0 -w /dev/null")
    sniffer.await_output("listening")
    dhcp = watched.spawn("udhcpc -f -i eth0 -t 0 -T 1 -s /bin/true")
    dhcp.await_output("discover")
    # Until the server counts as idle.
    time.sleep(2)
    scanner, rule = scan_until_blocked(agent, watched, nmap(scan, HOST), 0)
    assert rule["pid"] == scanner.pid
    (event,) = agent.events("attack-confirmed")
    candidates = set() if method == "probe" else {scanner.pid, sniffer.pid, dhcp.pid}
    assert {candidate["pid"] for candidate in event["candidates"]} == candidates


def test_a_dhcp_client_that_is_about_to_send_hides_no_raw_sender(agent, watched, method):
    client = send(watched, "dhcp_client", 0)
    sender = send(watched, "raw", 0)
    lookup = first_lookup(agent)
    assert who(lookup) == ("process", sender, 0)
    assert lookup["candidates"] == (set() if method == "probe" else {client, sender})


def test_of_two_active_raw_holders_only_the_probe_names_one(agent, watched, method):
    bystander = send(watched, "restless_raw_holder", 0)
    sender = send(watched, "raw", 0)
    lookup = first_lookup(agent)
    expected = (sender, set()) if method == "probe" else (None, {bystander, sender})
    assert (lookup.get("pid"), lookup["candidates"]) == expected


def checksummed(pseudo_header, segment, at):
    total = sum(struct.unpack(f"!{len(pseudo_header + segment) // 2}H", pseudo_header + segment))
    return segment[:at] + struct.pack("!H", 0xFFFF - total % 0xFFFF) + segment[at + 2 :]


def test_what_the_kernel_sends_is_never_blamed_on_a_process(agent, unprotected, network, method):
    guest = unprotected
    guest.run(f"client {HOST} {OPEN_PORT} 1 0", 501)
    in_time_wait = [p for p in network.seen() if p.dst == HOST][-1].src_port
    send(guest, "restless_raw_holder", 0)
    watch(agent, guest, method)
    agent.add_rule("deny vm web uid 0")

    def provoke(proto, packet, answer):
        with network.at_target(), socket.socket(socket.AF_INET, socket.SOCK_RAW, proto) as raw:
            raw.bind((HOST, 0))
            network.forget()
            raw.sendto(packet, (guest.address, 0))
        wait_for(
            lambda: any(p.dst == HOST and p.proto == answer for p in network.seen()), "an answer", 5
        )

    def tcp(port, flags):
        header = struct.pack("!HHIIBBHHH2s", OPEN_PORT, port, 1, 1, 0x50, flags, 1000, 0, 0, b"xx")
        pseudo_header = (
            socket.inet_aton(HOST)
            + socket.inet_aton(guest.address)
            + struct.pack("!HH", 6, len(header))
        )
        return checksummed(pseudo_header, header, 16)

    provoke(1, checksummed(b"", struct.pack("!BBHHH", 8, 0, 0, 7, 1), 2), answer=1)
    provoke(17, struct.pack("!HHHH", 9, 9, 8, 0), answer=1)
    provoke(6, tcp(9, flags=0x02), answer=6)
    provoke(6, tcp(10, flags=0x10), answer=6)
    provoke(6, tcp(in_time_wait, flags=0x10), answer=6)
    kinds = {sender["src_port"]: sender["kind"] for sender in agent.senders()}
    assert kinds[in_time_wait] == "kernel"
    assert set(kinds.values()) <= {"kernel", "unknown"}


CONTAINER = """
mkdir -p /run; set -e; sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1;
ip2 netns add box; ip2 link add outer type veth peer inner netns box; ip2 link set outer up;
ip2 address add 10.0.0.1/24 dev outer; ip2 address add fd00::1/64 dev outer nodad;
ip2 -n box link set inner up; ip2 -n box address add 10.0.0.2/24 dev inner;
ip2 -n box address add fd00::2/64 dev inner nodad;
ip2 -n box route add default via 10.0.0.1; ip2 -n box route add default via fd00::1;
nft add table inet nat;
nft 'add chain inet nat out { type nat hook postrouting priority 100; }';
nft add rule inet nat out oif eth0 udp sport 5353 masquerade;
nft add rule inet nat out oif eth0 masquerade fully-random
"""
IN_BOX = "nsenter -n/run/netns/box"


@pytest.fixture
def router(agent, own_guest, kernel, method):
    """A guest with a container behind its NAT, set up after the guest is protected."""
    guest = watch(agent, own_guest(Shape(kernel)).await_shell(), method)
    guest.load_modules("veth", "nft_chain_nat", "nft_masq", "vxlan")
    guest.install("ip2", "ip")
    guest.install("nft", "nft")
    guest.run(CONTAINER.replace("\n", " "))
    return guest


def test_senders_behind_the_guests_nat_are_resolved(agent, router, network):
    send(router, "idle_udp_server", 53)
    kinds = [(kind, host) for kind in ("tcp", "udp") for host in (SILENT_HOST, SILENT_HOST6)]
    # The last keeps its port on the way out, and that is the server's port too.
    for port, (kind, host) in enumerate(
        [*kinds, ("bound_udp", SILENT_HOST), ("ping", SILENT_HOST)], PORT
    ):
        allow_ping = "sysctl -qw net.ipv4.ping_group_range='0 999'"
        router.run(f"{IN_BOX} {allow_ping}")
        assert send(router, kind, 0, host, port, prefix=f"{IN_BOX} unshare -pf as 501") == 1
        pid = router.youngest("senders")
        assert who(first_lookup(agent, port)) == ("process", pid, 501), (kind, host)
    assert {p.src for p in network.seen() if p.dst == SILENT_HOST} == {router.address}

    rule = agent.add_rule("deny vm web uid 666")
    router.spawn(f"{IN_BOX} as 666 evade closed_syn {HOST} 7000 15").await_output("sent")
    wait_for(
        lambda: sum(it["hits"] for it in agent.rules()) == 15,
        "a container's abandoned SYNs to be dropped",
    )
    assert HOST not in {host for host, _ in network.probed()}
    agent("rule", "del", rule)

    for scan, uid in [("-sT", 501), ("-sS", 0)]:
        scanner, rule = scan_until_blocked(
            agent, router, f"{IN_BOX} as {uid} {nmap(scan, HOST)}", 0
        )
        assert (rule["pid"], rule["uid"]) == (scanner.pid, uid)
        scanner.stop("KILL")


def test_forwarded_and_tunnelled_packets_are_nobodys(agent, router, network):
    send(router, "idle_udp_server", 53)
    send(router, "restless_raw_holder", 0)
    addresses = socket.inet_aton("192.0.2.250") + socket.inet_aton(SILENT_HOST)
    header = checksummed(b"", struct.pack("!BBHIBBH", 0x45, 0, 28, 0, 9, 17, 0) + addresses, 10)
    with network.at_target(), socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        guests_mac = bytes([0x52, 0x54, 0, 0, 0, router.number])
        link.sendto(
            header + struct.pack("!HHHH", 5353, PORT, 8, 0), ("target0", 0x0800, 0, 0, guests_mac)
        )
    assert first_lookup(agent)["kind"] == "unknown"

    # No socket explains this SYN, which leaves with the guest's own address. It must arrive.
    header = checksummed(b"", struct.pack("!BBHIBBH", 0x45, 0, 40, 0, 9, 6, 0) + addresses, 10)
    syn = struct.pack("!HHIIBBHHH", 4000, PORT + 1, 1, 0, 0x50, 0x02, 1000, 0, 0)
    syn = checksummed(addresses + struct.pack("!HH", 6, len(syn)), syn, 16)
    router.end_jobs()
    with network.at_target(), socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        link.sendto(header + syn, ("target0", 0x0800, 0, 0, guests_mac))
    wait_for(lambda: (SILENT_HOST, PORT + 1) in network.probed(), "the forwarded SYN")

    tunnel = f"vxlan id 1 remote {SILENT_HOST} dstport 4789 srcport 4789 4790"
    router.run(f"ip2 link add tunnel type {tunnel}; ip2 link set tunnel up")
    wait_for(
        lambda: any(s["dst_port"] == 4789 and s["kind"] == "kernel" for s in agent.senders()),
        "the tunnel's packets",
    )


@pytest.mark.parametrize(
    ("rounds", "lookups"), [(630, 3000), pytest.param(2100, 10_000, marks=pytest.mark.slow)]
)
def test_no_wrong_process_is_named_while_processes_and_ports_churn(
    agent, own_guest, kernel, rounds, lookups
):
    guest = own_guest(Shape(kernel, cpus=2)).await_shell()
    agent.restart(*churn.AGENT_FLAGS).protect(guest)
    assert churn.assert_nobody_wrong_is_named(agent, guest, rounds) >= lookups
