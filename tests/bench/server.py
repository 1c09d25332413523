"""nginx in a guest, and ApacheBench at the target."""

import re
import subprocess
from typing import NamedTuple

from lab.paths import NGINX

PAGE_BYTES = 50 * 1024
CONFIG = """
user root; daemon off; pid /tmp/nginx.pid;
events {}
http {
    access_log off; sendfile on;
    client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp;
    uwsgi_temp_path /tmp; scgi_temp_path /tmp;
    server { listen 80; root /www; }
}
"""
# The owner of the sockets that crowd the guest.
HOARDER = 501
# A run has this many requests, unless they would take longer than this.
REQUESTS, LONGEST_SECONDS = 40, 0.2


def rules(count, first=f"deny uid {HOARDER}"):
    """They cover accepted connections. Those after the first name pids that do not exist."""
    return [first] + [f"deny pid {4_000_000 + index}" for index in range(count - 1)]


def crowd(guest, processes, sockets):
    """Adds idle processes, and one that holds the sockets."""
    guest.run(f"hoard {processes} 0", timeout=600)
    if sockets:
        guest.run(f"hoard 1 {sockets}", HOARDER, timeout=600)


def serve(guest):
    if not guest.run("ls /opt/nginx 2>/dev/null", check=False):
        guest.install("nginx", NGINX)
        guest.pipe("cat >/tmp/nginx.conf", CONFIG.encode())
        guest.pipe("cat >/www/page.html", b"x" * PAGE_BYTES)
        guest.run("mkdir -p /etc; echo root:x:0:0::/: >/etc/passwd; echo root:x:0: >/etc/group")
    guest.spawn("nginx -e stderr -c /tmp/nginx.conf")
    guest.network.fetch_page(guest, 80)


class Run(NamedTuple):
    requests_per_second: float
    # xFilter's, for each request.
    cpu_microseconds: float


class Client:
    def __init__(self, network, lanes, concurrency=1):
        self.network, self.lanes, self.concurrency = network, lanes, concurrency
        self.requests = dict.fromkeys(lanes, 2 * concurrency)
        for _ in range(2):
            fitting = {it: int(self.run(it).requests_per_second * LONGEST_SECONDS) for it in lanes}
            # A run has a fixed cost too, so lanes of about one speed get the same number.
            usual = min(REQUESTS, max(fitting.values()))
            self.requests = {
                it: max(2 * concurrency, usual if 3 * count > usual else count)
                for it, count in fitting.items()
            }

    def run(self, treatment):
        lane, requests = self.lanes[treatment], self.requests[treatment]
        command = f"ab -q -n {requests} -c {self.concurrency} -B {lane.peer}"
        cpu = lane.cpu_seconds()
        with self.network.at_target():
            url = f"http://{lane.address}/page.html"
            text = subprocess.check_output([*command.split(), url], text=True)
        cpu = lane.cpu_seconds() - cpu
        figures = dict(re.findall(r"(.*): +([\d.]+)", text))
        assert int(figures["HTML transferred"]) == requests * PAGE_BYTES, text
        return Run(float(figures["Requests per second"]), 1e6 * cpu / requests)
