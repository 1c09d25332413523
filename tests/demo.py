"""The story of one port scan. `make demo` runs this inside the lab."""

import sys
import textwrap

from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.network import HOST, Network
from lab.scans import nmap, scan_until_blocked


def step(title):
    print(f"\n\033[1m{title}\033[0m" if sys.stdout.isatty() else f"\n{title}", flush=True)


def show(text):
    print(textwrap.indent(text.rstrip(), "    "), flush=True)


def xfilter(agent, *arguments):
    show(f"$ xfilter {' '.join(map(str, arguments))}\n{agent(*arguments)}")


def main():
    step("1. Booting a Debian guest on a private network (a few seconds under emulation)")
    network = Network()
    guest = Guest(network, Shape("6.1")).await_shell()
    server = guest.spawn("httpd -f -p 8000 -h /www", 33)
    show(f"Its web server, pid {server.pid}, says: {network.fetch_page(guest, 8000)}")

    step("2. Protecting it, with nothing installed inside")
    agent = Agent().start()
    xfilter(agent, "vm", "protect", "web", "--qmp", guest.qmp, "--tap", guest.tap)
    xfilter(agent, "sockets", "web")

    step("3. An ordinary user in the guest, uid 501, scans 1,000 ports")
    command = nmap("-sT", HOST)
    show(f"guest$ {command}")
    scanner, rule = scan_until_blocked(agent, guest, command, 501)
    show(f"The guest says that nmap is pid {scanner.pid}.")

    step("4. The alert, the sender and the rule")
    xfilter(agent, "events")
    xfilter(agent, "rule", "list")

    step("5. The result")
    page, probed = network.fetch_page(guest, 8000), len(network.probed())
    show(f"The target saw {probed} of the 1,000 ports.")
    show(f"The web server still says: {page}")
    agent.close()
    guest.stop()
    if rule["pid"] != scanner.pid or probed > 100:
        sys.exit("The demo failed: the scan was not stopped at its sender in time.")


if __name__ == "__main__":
    main()
