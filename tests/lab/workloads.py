"""Ordinary work that looks somewhat like an attack. Each checks that it got done."""

import hashlib
import json
import re
import socket
import struct
import subprocess

from .network import EMPTY_NETWORK, HOST, HOST6, SILENT_HOST
from .services import await_listener, http, running, serving, smtp

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def iperf3(sender, network, flags):
    with running(network.at_target, f"iperf3 -s -B {HOST}", **QUIET):
        await_listener(network.at_target, 5201)
        return json.loads(sender.run(f"iperf3 -J -t 6 -c {HOST} {flags}"))["end"]


def tcp_transfer(guest, network):
    guest.provide("iperf3")
    assert iperf3(guest, network, "-P 4 -b 20M")["sum_received"]["bytes"] > 1 << 20


def udp_transfer(guest, network):
    guest.provide("iperf3")
    assert iperf3(guest, network, "-u -l 64 -b 10M")["sum"]["packets"] > 6 * 1500


def web_server(guest, network):
    guest.spawn("httpd -f -p 8000 -h /www", 33)
    network.fetch_page(guest, 8000)
    for host in guest.address, f"[{guest.address6}]":
        with network.at_target():
            command = ["ab", "-q", "-n", "1000", "-c", "8", f"http://{host}:8000/"]
            assert re.search(r"Failed requests: +0\n", subprocess.check_output(command, text=True))


def crawler(guest, network):
    """Over 250 sites, with a dead link after every third."""
    guest.provide("wget")
    hosts = [f"198.51.100.{n}" for n in range(2, 252)]
    links = [f"http://{host}/" for host in hosts]
    for n in range(0, 250, 3):
        links[n] += f'">a</a><a href="http://{hosts[n]}:81/'
    page = "".join(f'<a href="{link}">a</a>' for link in links).encode()
    with serving(network, 80, http(page)) as sites:
        guest.run(
            f"/opt/wget -q -r -H -l 1 -t 1 -e robots=off -P /tmp/crawl http://{HOST}/", 501, False
        )
    assert set(sites.hosts) >= set(hosts)
    guest.run("rm -r /tmp/crawl")


def resolver(guest, network):
    """It asks 200 servers for the zones that its clients want, and a quarter of them are dead."""
    guest.provide("dnsmasq")
    zones = {n: f"{EMPTY_NETWORK if n % 4 == 0 else '198.51.100'}.{n}" for n in range(2, 202)}
    servers = "".join(f"server=/zone{n}.test/{host}\n" for n, host in zones.items())
    guest.pipe("cat >/tmp/zones", servers.encode())
    guest.run("mkdir -p /etc; echo nobody:x:65534:65534::/: >/etc/passwd")
    common = "-d -R -h -c 0 -0 1000"
    guest.spawn(f"dnsmasq {common} -C /tmp/zones")
    queries = "".join(f"host{n}.zone{2 + n % 200}.test A\n" for n in range(3000))
    with running(network.at_target, f"dnsmasq {common} -C /dev/null -A /test/192.0.2.99", **QUIET):
        await_listener(network.at_target, 53)
        network.connect(guest, 53).close()
        with network.at_target():
            command = ["dnsperf", "-s", guest.address, "-Q", "300", "-q", "1000", "-t", "2"]
            report = subprocess.check_output(command, input=queries, text=True)
    assert int(re.search(r"NOERROR (\d+)", report)[1]) > 2000


def mail_server(guest, network):
    """Two hundred mails, to 80 servers on port 25 and through two providers on 587."""
    guest.provide("curl")
    send = "curl -sS --mail-from a@example.org --mail-rcpt b@example.org -T /www/index.html"
    with serving(network, 25, smtp) as servers, serving(network, 587, smtp):
        for urls in ["198.51.100.[1-80]/"] * 2 + ["198.51.100.[1-2]:587/[1-20]"]:
            guest.run(f"{send} smtp://{urls}", 8)
    assert len(set(servers.hosts)) == 80


def traceroute(guest, _):
    """In each of its ways. The silent host takes it through all thirty hops."""
    guest.provide("traceroute")
    for flags in "", "-T -p 443", "-U", "-I":
        for host in SILENT_HOST, HOST6:
            assert guest.run(f"/opt/traceroute -n -w 0.2 {flags} {host}").count("\n") >= 1


def peer_to_peer(guest, network):
    """aria2 gets 480 peers from its tracker, all on one port, and half of them are dead."""
    guest.provide("aria2c")
    hosts = [f"{net}.{n}" for n in range(2, 242) for net in ("198.51.100", EMPTY_NETWORK)]
    peers = b"".join(socket.inet_aton(host) + struct.pack("!H", 6881) for host in hosts)
    info = b"d6:lengthi1e4:name1:f12:piece lengthi16384e6:pieces20:%se" % bytes(20)
    url = f"http://{HOST}:6969/announce".encode()
    guest.pipe("cat >/tmp/f.torrent", b"d8:announce%d:%s4:info%se" % (len(url), url, info))
    tracker = http(b"d8:intervali60e5:peers%d:%se" % (len(peers), peers))

    def peer(connection):
        connection.read(68)
        connection.write(
            b"\x13BitTorrent protocol" + bytes(8) + hashlib.sha1(info).digest() + b"p" * 20
        )

    flags = "-q -d /tmp/p2p --enable-dht=false --bt-max-peers=0"
    with serving(network, 6969, tracker), serving(network, 6881, peer) as live:
        guest.run(f"aria2c {flags} --stop=30 /tmp/f.torrent", 501, check=False)
    dead = {it.dst for it in network.seen() if it.dst.startswith(EMPTY_NETWORK)}
    assert min(len(set(live.hosts)), len(dead)) > 120, (len(set(live.hosts)), len(dead))


WORKLOADS = {
    work.__name__: work
    for work in [
        traceroute,
        tcp_transfer,
        udp_transfer,
        web_server,
        crawler,
        resolver,
        mail_server,
        peer_to_peer,
    ]
}
