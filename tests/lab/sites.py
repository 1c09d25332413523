"""Two guests that act as hosts, joined by ESP. Behind each, a namespace stands for its VMs."""

import functools
import json
import random
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

from .guest import Guest, Shape
from .kernels import cached, output
from .network import Namespace, ip
from .paths import SCRATCH, XFILTER
from .waiting import wait_for

LINK, PORT = "site", 297
MODULES = ["tun", "bridge", "xfrm_user", "esp4", "esp6", "sch_netem"]
# In later kernels, some of these are library code or have another name.
CRYPTO = ["gcm", "ghash-generic", "ctr", "seqiv", "drbg", "sha512_generic", "jitterentropy_rng"]
CRYPTO += ["authenc", "echainiv", "cbc", "crypto_null"]
# The lab has no way out, and nothing to hide.
KEY = "0x" + "5a" * 16
HMAC = f"auth-trunc hmac(sha256) {KEY}{KEY[2:]} 128"
ALGORITHMS = {
    "gcm": f"aead rfc4106(gcm(aes)) {KEY}01020304 128",
    "cbc": f"enc cbc(aes) {KEY} {HMAC}",
    "null": f"enc ecb(cipher_null) '' {HMAC}",
    "gmac": f"aead rfc4543(gcm(aes)) {KEY}01020304 128",
    "unchecked": f"enc cbc(aes) {KEY}",
}


@functools.cache
def stripped_program():
    """A sixth of the size, to copy into an emulated guest."""
    output("strip", "-o", SCRATCH / "xfilter", XFILTER)
    return SCRATCH / "xfilter"


class Site(Guest):
    def __init__(self, network, kernel, prefix):
        self.lan, self.gateway, self.vm = f"{prefix}.0/24", f"{prefix}.1", f"{prefix}.2"
        self.lan_tap, self.job = f"lan{network.add_host()}", None
        more = ["-netdev", f"tap,id=lan,ifname={self.lan_tap},script=no,downscript=no"]
        # Without segmentation offload, so that what the VMs receive is counted packet by packet.
        card = f"mac=52:54:00:00:01:{prefix[1:3]},host_tso4=off,host_tso6=off"
        more += ["-device", f"virtio-net-pci,netdev=lan,romfile=,{card}"]
        super().__init__(
            network, Shape(kernel, command_line="mitigations=off tsc=reliable", more=tuple(more))
        )
        namespace = Namespace()
        self.inside = namespace.entered
        ip(f"link set {self.lan_tap} netns {namespace.path}\n")
        with self.inside():
            ip(
                f"link set {self.lan_tap} up\naddress add {self.vm}/24 dev {self.lan_tap}\n"
                f"route add default via {self.gateway}\n"
            )

    def equip(self):
        self.load_modules(*MODULES, *filter(cached(self.shape.kernel).has_module, CRYPTO))
        self.install("xfilter", stripped_program())
        self.provide("ip", "tc")
        self.ip("route del 198.51.100.0/24", "route del 203.0.113.0/24", "link set eth1 up")
        self.ip(f"address add {self.gateway}/24 dev eth1")
        self.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.default.disable_ipv6=1")

    def ip(self, *commands):
        return self.run(f"printf '%s\\n' {shlex.join(commands)} | /opt/ip -batch -")

    def disturb(self, netem):
        """What it sends on the wire is then lost, repeated or late, as netem's words say."""
        self.run("/opt/tc qdisc del dev eth0 root", check=False)
        if netem:
            self.run(f"/opt/tc qdisc add dev eth0 root netem limit 10000 {netem}")

    def configure(self, keys):
        lines = [f"{key.replace('_', '-')} = {json.dumps(value)}" for key, value in keys.items()]
        self.run(f"printf '%s\\n' {shlex.join([f'[link.{LINK}]', *lines])} >/tmp/link.toml")

    def start_link(self):
        self.job = self.spawn(f"xfilter link run {LINK} --config /tmp/link.toml")

    def stop_link(self, signal="TERM"):
        job, self.job = self.job, None
        return job.stop(signal) if job else ""

    def status(self):
        return json.loads(self.run(f"xfilter link status {LINK} --json"))

    def counters(self):
        return self.status()["counters"]

    def await_state(self, state, reason=""):
        def status():
            text = self.run(f"xfilter link status {LINK} --json", check=False)
            found = json.loads(text) if text.startswith("{") else {"state": None}
            return found["state"] == state and reason in (found["reason"] or "") and found

        try:
            return wait_for(status, f"the link to be {state} {reason}", every=0.2)
        except TimeoutError as error:
            error.add_note(self.job.output() if self.job else "it does not run")
            raise


class Sites:
    def __init__(self, network, kernel):
        self.both = self.a, self.b = [
            Site(network, kernel, it) for it in ("198.51.100", "203.0.113")
        ]
        self.ways = [(self.a, self.b), (self.b, self.a)]
        self.each(Site.await_shell)
        for site in self.both:
            site.equip()

    def each(self, action):
        with ThreadPoolExecutor() as pool:
            return list(pool.map(action, self.both))

    def stop(self):
        for site in self.both:
            site.stop()

    def clear(self):
        """No link, no IPsec and a clean wire."""

        def clear(site):
            site.end_jobs()
            site.job = None
            site.disturb(None)
            site.run(
                f"/opt/ip link del {LINK}; /opt/ip link del br0; rm -r /run/xfilter", check=False
            )
            site.ip("xfrm policy flush", "xfrm state flush", "route flush proto 99")
            site.ip("route flush cache", "neighbour flush all")

        self.each(clear)
        self.limit(None)
        for site in self.both:
            with site.inside():
                ip("route flush proto 99\nroute flush cache\n")
                ip("neighbour flush all\ntcp_metrics flush\n")

    def limit(self, rate):
        """The wire's rate each way. It counts IP packets, without their Ethernet header."""
        for site in self.both:
            subprocess.run(["tc", "qdisc", "del", "dev", site.tap, "root"], capture_output=True)
            if rate:
                table, bucket = "stab overhead -14", f"rate {rate} burst 32kb latency 50ms"
                output(*f"tc qdisc add dev {site.tap} root {table} tbf {bucket}".split())

    def ends(self, ipv6=False):
        return [(a.address6, b.address6) if ipv6 else (a.address, b.address) for a, b in self.ways]

    def add_states(self, ipv6=False, mode="transport", algorithms="gcm"):
        """They have no replay window, which leaves that to the link."""
        commands = [
            f"xfrm state add src {src} dst {dst} proto esp spi {0x1000 + index} reqid 7 "
            f"mode {mode} {ALGORITHMS[algorithms]}"
            for index, (src, dst) in enumerate(self.ends(ipv6))
        ]
        self.each(lambda site: site.ip(*commands))

    def add_policies(self, ipv6=False, mode="transport", only=""):
        """For all traffic between the hosts, or `only` some."""
        for site, (local, peer) in zip(self.both, self.ends(ipv6), strict=True):
            site.ip(
                *(
                    f"xfrm policy add src {src} dst {dst} {only} dir {way} priority 100 "
                    f"tmpl src {src} dst {dst} proto esp reqid 7 mode {mode}"
                    for way, src, dst in [("out", local, peer), ("in", peer, local)]
                )
            )

    def start_plain_esp(self):
        """The usual tunnel between two sites' networks."""
        self.add_states(mode="tunnel")
        for site, other in self.ways:
            site.ip(
                f"route add {other.lan} via {other.address} proto 99",
                *(
                    f"xfrm policy add src {src.lan} dst {dst.lan} dir {way} "
                    f"tmpl src {src.address} dst {dst.address} proto esp reqid 7 mode tunnel"
                    for way, src, dst in [("out", site, other), ("fwd", other, site)]
                ),
            )

    def start_ends(self, ipv6=False, **keys):
        """Starts both ends, and routes the VMs into them."""
        for (site, other), (local, peer) in zip(self.ways, self.ends(ipv6), strict=True):
            site.configure({"local": local, "peer": peer, **keys})
            site.ip(
                f"tuntap add {LINK} mode tap",
                f"link set {LINK} up",
                f"route add {other.lan} via {other.gateway} dev {LINK} onlink",
            )
            site.start_link()

    def await_up(self):
        self.each(lambda site: site.await_state("up"))

    def start_link(self, **keys):
        self.add_states()
        self.add_policies()
        self.start_ends(**keys)
        self.await_up()

    def transfer(self, count):
        """Sends that many bytes over TCP from A's VMs to B's, and checks them there."""
        data = random.Random(count).randbytes(count)
        with self.b.inside():
            listener = socket.create_server(("", 0))
        listener.settimeout(60)

        def receive():
            with listener.accept()[0] as connection:
                connection.settimeout(60)
                return connection.makefile("rb").read()

        with listener, ThreadPoolExecutor() as pool:
            received = pool.submit(receive)
            with self.a.inside():
                sender = socket.create_connection((self.b.vm, listener.getsockname()[1]), 60)
            with sender:
                sender.sendall(data)
            assert received.result() == data
