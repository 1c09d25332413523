"""A shop on Debian with nginx, php-fpm, Postfix, Unbound and cron, and the hosts that it uses."""

import contextlib
import itertools
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from . import debian
from .guest import Guest, Shape
from .network import EMPTY_NETWORK
from .paths import REPO
from .services import await_listener, http, running, serving, smtp
from .waiting import wait_for

FILES = REPO / "tests/tenant"
PHP_UID = 33
# The shop's usual destinations.
PAYMENTS, FORWARDER, OWNERS_MAIL = "198.51.100.10", "198.51.100.11", "198.51.100.12"
# Its victims, besides the empty network.
SITE, NAME_SERVER = "198.51.100.20", "198.51.100.21"
MAIL_SERVERS = [f"2001:db8:1::25:{n:x}" for n in range(500)]
DEAD_ZONES = 200
# A destination is usual once it has been known for a minute.
WARM_UP_SECS = 65

START = """
ip link set eth0 up
ip address add {address}/24 dev eth0
ip address add {address6}/64 dev eth0 nodad
ip route add default via 192.0.2.1
ip route add default via 2001:db8::1
hostname shop.example
rm -f /etc/resolv.conf; echo nameserver 127.0.0.1 >/etc/resolv.conf
rm -f /etc/unbound/unbound.conf.d/re* /etc/unbound/unbound.conf.d/root*
cp /etc/php/pool.conf /etc/php/*/fpm/pool.d/www.conf
systemctl start unbound nginx $(cd /lib/systemd/system; echo php*-fpm.service) postfix cron
"""


def zones():
    """Where Unbound sends its queries. These stand in for delegations."""
    stubs = {f"dead{n}": f"{EMPTY_NETWORK}.{n + 1}" for n in range(DEAD_ZONES)}
    stubs["victim"] = NAME_SERVER
    lines = [f'stub-zone:\n name: "{zone}.example"\n stub-addr: {to}' for zone, to in stubs.items()]
    return "\n".join([*lines, f'forward-zone:\n name: "."\n forward-addr: {FORWARDER}\n'])


class Tenant(Guest):
    def __init__(self, network, kernel):
        files = Path(tempfile.mkdtemp(prefix="tenant-")) / "files"
        shutil.copytree(FILES, files)
        (files / "etc/unbound/unbound.conf.d/zones.conf").write_text(zones())
        drives = tuple(debian.TENANT.drives(kernel, files))
        super().__init__(
            network, Shape(kernel, 1536, cpus=2, command_line=debian.BOOT, more=drives)
        )
        commands = START.format(address=self.address, address6=self.address6).strip().splitlines()
        self.await_shell().run("set -e; " + "; ".join(commands), timeout=300)

    def request(self, page, timeout=60):
        """Any thread may call it."""
        with self.network.at_target():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://{self.address}/{page}", timeout=timeout) as reply:
                return reply.read().decode().strip()

    def break_in(self, attack, workers=1):
        """Has so many of PHP's workers run an attack, each on its own part of the victims."""
        for part in range(workers):
            assert self.request(f"shell.php?attack={attack}&part={part}&of={workers}") == "started"

    def clean_up(self):
        self.run("touch /tmp/stop; systemctl restart 'php*-fpm' unbound; rm /tmp/stop")
        self.run("postfix stop; postsuper -d ALL; systemctl restart 'postfix*'", check=False)


class Internet(contextlib.ExitStack):
    """`mail` has each message's subject."""

    def __init__(self, network):
        super().__init__()
        self.mail = []
        records = {"pay": PAYMENTS, "owner": OWNERS_MAIL, "site": SITE}
        records |= {f"domain{n}": server for n, server in enumerate(MAIL_SERVERS)}
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        hosts = "".join(f"host-record={name}.example,{to}\n" for name, to in records.items())
        (folder / "hosts").write_text(
            hosts + "local=/example/\naddress=/usual.example/192.0.2.99\n"
        )
        dnsmasq = f"dnsmasq -d -R -h -C {folder}/hosts"
        self.enter_context(running(network.at_target, dnsmasq, stderr=subprocess.DEVNULL))
        await_listener(network.at_target, 53)
        self.web = self.enter_context(serving(network, 443, self._serve_web, socket.AF_INET6))
        self.enter_context(serving(network, 25, self._take_mail, socket.AF_INET6))

    @staticmethod
    def _serve_web(connection):
        is_page = connection.readline().startswith(b"GET /page ")
        http(b"x" * 20_000 if is_page else b"accepted")(connection)

    def _take_mail(self, connection):
        smtp(
            connection,
            lambda line: (
                line.startswith(b"Subject: ") and self.mail.append(line[9:].decode().strip())
            ),
        )

    def spam(self):
        return self.mail.count("spam")


class Shoppers(threading.Thread):
    """Fetch a page, pay and have a usual name looked up, over and over. No answer is cached."""

    def __init__(self, tenant):
        super().__init__(daemon=True)
        self.tenant, self.rounds, self.failures = tenant, 0, []
        self._is_over = threading.Event()

    def run(self):
        for self.rounds in itertools.count():
            for page, expected in [
                ("index.html", "Welcome"),
                ("pay.php", "accepted"),
                (f"look-up.php?name=n{time.monotonic_ns()}.usual.example", "192.0.2.99"),
            ]:
                try:
                    reply = self.tenant.request(page)
                except OSError as error:
                    reply = repr(error)
                if reply != expected:
                    self.failures.append((page, reply))
            if self._is_over.wait(0.5):
                return

    def await_rounds(self, count):
        wanted = self.rounds + count
        wait_for(lambda: self.rounds >= wanted, "shoppers", 180)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self.join()
