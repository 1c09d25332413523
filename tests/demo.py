"""The story of one port scan. `make demo` runs this inside the lab."""

import os
import shlex
import sys
import textwrap
from datetime import UTC, datetime

from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.network import HOST, Network
from lab.paths import REPO
from lab.scans import nmap, scan_until_blocked
from lab.waiting import wait_for


def step(title):
    print(f"\n\033[1m{title}\033[0m" if sys.stdout.isatty() else f"\n{title}", flush=True)


def show(text):
    print(textwrap.indent(text.rstrip(), "    "), flush=True)


def xfilter(agent, *arguments):
    show(f"$ xfilter {shlex.join(map(str, arguments))}\n{(text := agent(*arguments))}")
    return text


def main(network):
    step("1. Booting a Debian guest on a private network (a few seconds under emulation)")
    guest = Guest(network, Shape("6.1")).await_shell()
    server = guest.spawn("httpd -f -p 8000 -h /www", 33)
    show(f"Its web server, pid {server.pid}, says: {network.fetch_page(guest, 8000)}")

    step("2. Protecting it, with nothing installed inside")
    agent = Agent().start()
    agent.configure("[journal]\nenabled = true")
    xfilter(agent, "vm", "protect", "web", "--qmp", guest.qmp, "--tap", guest.tap)
    xfilter(agent, "sockets", "web")

    step("3. An ordinary user in the guest, uid 501, scans 1,000 ports")
    command = nmap("-sT", HOST)
    show(f"guest$ {command}")
    scanner, rule = scan_until_blocked(agent, guest, command, 501)
    ticket = datetime.now(UTC).strftime("%d/%b/%Y:%H:%M:%S +0000")
    show(f"The guest says that nmap is pid {scanner.pid}.")
    page = network.fetch_page(guest, 8000)
    wait_for(lambda: agent.rules()[0]["hits"] >= 100, "the scan to go on in vain")
    probed = len(network.probed())
    show(f"The target saw {probed} of the 1,000 ports.")
    show(f"The web server still says: {page}")

    step("4. What was blocked, and why")
    answers = [xfilter(agent, "incident", "show", 1)]

    step("5. The victim's ticket has only its address and a time")
    answers.append(xfilter(agent, "lookup", HOST, ticket, "--limit", 3))

    report, built = REPO / "target/demo-report.html", (REPO / "target").stat()
    agent("incident", "report", 1, "--output", report)
    os.chown(report, built.st_uid, built.st_gid)
    agent.close()
    guest.stop()
    if rule["pid"] != scanner.pid or probed > 100:
        sys.exit("The demo failed: the scan was not stopped at its sender in time.")
    if not all(f'"nmap" (pid {scanner.pid}, uid 501)' in answer for answer in answers):
        sys.exit("The demo failed: an answer does not name the scanner.")
    step("6. The report for the VM's owner")
    show(f"Open {report.as_uri()}")


if __name__ == "__main__":
    with Network().sniffing() as lab:
        main(lab)
