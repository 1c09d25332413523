"""Raatschen's experiment: 131,068 clients flood a UDP server, whose log gets them banned."""

import contextlib
import functools
import ipaddress
import json
import os
import re
import struct
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from lab import fail2ban
from lab.agent import Agent
from lab.kernels import output
from lab.network import ip
from lab.paths import CACHE, RING_LIBRARY, SCRATCH
from lab.services import await_listener, running
from lab.waiting import wait_for

from . import stats
from .wire import OBSERVER_CPU, SENDER_CPU, UDP, open_tap, program

TAP, MAC, PORT, FRAME_BYTES = "siege0", "02:00:00:00:00:01", 8080, 64
SERVERS = {4: ipaddress.ip_address("198.19.0.1"), 6: ipaddress.ip_address("2001:db8:2::1:1")}
UNWANTED = [
    ipaddress.ip_address(network) + number
    for number in range(1, 65535)
    for network in ("198.18.0.0", "2001:db8:2::")
]
GOOD = [ipaddress.ip_address("198.19.1.0") + number for number in range(1, 255)]
# So many unwanted packets go with each good one.
RATIO = 100
MAXRETRY, CYCLES = 3, 3
FILTER = """
[Definition]
failregex = ^ client <ADDR> exceeded request rate limit$
datepattern = ^%%Y-%%m-%%d %%H:%%M:%%S
"""
FAIL2BAN = """
[Definition]
loglevel = ERROR
logtarget = STDERR
allowipv6 = yes
syslogsocket = auto
dbpurgeage = 1d
socket = {folder}/socket
pidfile = {folder}/pid
dbfile = {folder}/fail2ban.db
"""
FAIL2BAN_JAIL = """
[flood]
enabled = true
filter = flood
logpath = {log}
backend = pyinotify
usedns = no
maxretry = {maxretry}
bantime = {bantime}
findtime = 600
action = nftables[type=allports, protocol=udp, blocktype=drop]
"""


def checksum(data):
    return (-sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF or 0xFFFF).to_bytes(2)


def frame(client, payload):
    addresses = client.packed + SERVERS[client.version].packed
    udp = struct.pack("!HHH", 4000, PORT, 10)
    udp += checksum(addresses + struct.pack("!HH", UDP, 10) + udp + payload) + payload
    if client.version == 4:
        header = struct.pack("!BBHIBB", 0x45, 0, 30, 0, 64, UDP)
        header = b"\x08\x00" + header + checksum(header + addresses)
    else:
        header = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, 10, UDP, 64)
    ethernet = bytes.fromhex(MAC.replace(":", "")) + b"\x02\0\0\0\0\xfa"
    return (ethernet + header + addresses + udp).ljust(FRAME_BYTES, b"\0")


@functools.cache
def one_turn():
    """A file with a frame from each unwanted client, and how many good ones lie between them."""
    frames = []
    for index, client in enumerate(UNWANTED):
        frames.append(frame(client, b"B\n"))
        if index % RATIO == 0:
            frames.append(frame(GOOD[index // RATIO % len(GOOD)], b"G\n"))
    (SCRATCH / "turn").write_bytes(b"".join(frames))
    return SCRATCH / "turn", len(frames) - len(UNWANTED)


@contextlib.contextmanager
def xfilter(source, folder, log, bantime):
    """Each contender yields a function that gives its lines and CPU seconds so far."""
    agent = Agent()
    agent.environment["XFILTER_STATE_DIR"] = str(folder / "state")
    keys = f'{source} = "{log}"\nfilter = "{folder}/filter.d/flood.conf"\ninterface = "{TAP}"'
    agent.config.write_text(f"[jail.flood]\n{keys}\nmaxretry = {MAXRETRY}\nbantime = {bantime}")
    if source == "ring":
        # The server shares its core with the agent, and logs on while that waits for its turn.
        agent("ring", "write", log, "--segments", 1, "--segment-size", "16MiB", input="")
    agent.start()
    yield lambda: (agent.json("jail", "list")[0]["lines"], agent.cpu_seconds())
    agent.close()


@contextlib.contextmanager
def debians_fail2ban(folder, log, bantime):
    (folder / "action.d").symlink_to(fail2ban.FILTERS.with_name("action.d"))
    (folder / "fail2ban.conf").write_text(FAIL2BAN.format(folder=folder))
    (folder / "jail.conf").write_text(
        FAIL2BAN_JAIL.format(log=log, maxretry=MAXRETRY, bantime=bantime)
    )
    status = fail2ban.command("fail2ban-client", "-c", folder, "status", "flood")

    def spent():
        lines = int(re.search(r"Total failed:\s*(\d+)", output(*status))[1])
        # Its own time, without that of the nft commands that it runs.
        ticks = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return lines, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    with subprocess.Popen(
        fail2ban.command("fail2ban-server", "-c", folder, "-f", "start")
    ) as server:
        try:
            wait_for(lambda: not subprocess.run(status, capture_output=True).returncode, "fail2ban")
            yield spent
        finally:
            # Ended gently, it would lift its bans one by one.
            server.kill()
    subprocess.run(["nft", "delete", "table", "inet", "f2b-table"], capture_output=True)


CONTENDERS = {
    "xFilter, ring": functools.partial(xfilter, "ring"),
    "xFilter, file": functools.partial(xfilter, "file"),
    "fail2ban, file": debians_fail2ban,
}


class Run(NamedTuple):
    packets_per_second: float
    percent_dropped: float
    percent_good_served: float
    lines_per_cpu_second: float


def besiege(tap, seconds):
    """Returns how many turns were sent. The sender has one core, and all else the other."""
    frames, good = one_turn()
    blast = [program("blast"), frames, FRAME_BYTES, 0, len(UNWANTED) + good, 1, tap]
    turns, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        subprocess.check_output(map(str, ["taskset", "-c", SENDER_CPU, *blast]), pass_fds=[tap])
        turns += 1
    return turns


def measure(tap, bantime, name):
    # A log file and the stores are on the disk, as they would be.
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        folder, source = Path(scratch), name.split()[-1]
        log = Path(tempfile.mkdtemp()) / "ring" if source == "ring" else folder / "log"
        (folder / "log").touch()
        (folder / "filter.d").mkdir()
        (folder / "filter.d/flood.conf").write_text(FILTER)
        command = f"{program('log_server', RING_LIBRARY, '-pthread')} {PORT} {source} {log}"
        with CONTENDERS[name](folder, log, bantime) as spent:
            with running(contextlib.nullcontext, command, stdout=subprocess.PIPE) as server:
                await_listener(contextlib.nullcontext, PORT)
                _, cpu_before = spent()
                turns = besiege(tap, CYCLES * bantime)
                server.terminate()
                got = json.load(server.stdout)
            lines, cpu = spent()
    unwanted, good = turns * len(UNWANTED), turns * one_turn()[1]
    # What the server's socket had no room for has passed the filter too.
    passed = got["unwanted"] + got["overflowed"] - (good - got["good"])
    droppable = unwanted - CYCLES * MAXRETRY * len(UNWANTED)
    return Run(
        (unwanted + good) / CYCLES / bantime,
        100 * (unwanted - passed) / droppable,
        100 * got["good"] / good,
        lines / (cpu - cpu_before),
    )


def run(_, report):
    tap, bantime = open_tap(TAP), report.rounds(30, 6)
    os.set_blocking(tap, False)
    ip(
        f"link set {TAP} address {MAC} up\n"
        f"address add {SERVERS[4]}/15 dev {TAP}\naddress add {SERVERS[6]}/64 dev {TAP} nodad\n"
    )
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {OBSERVER_CPU})
    runs = stats.in_random_order(
        CONTENDERS, report.rounds(3, 2), functools.partial(measure, tap, bantime)
    )
    os.sched_setaffinity(0, cpus)
    os.close(tap)

    runs = {name: Run(*zip(*its, strict=True)) for name, its in runs.items()}
    rows = [
        [
            name,
            *(
                format(stats.mean(it), spec)
                for it, spec in zip(its, [",.0f", ".2f", ".2f", ",.0f"], strict=True)
            ),
        ]
        for name, its in runs.items()
    ]
    head = ["", "packets a second", "% dropped", "% of good ones served", "lines per CPU second"]
    report.table("jails", f"{len(UNWANTED):,} clients, {CYCLES} bans of {bantime} s", head, rows)
    theirs = runs.pop("fail2ban, file").lines_per_cpu_second
    dropped = min((stats.mean(its.percent_dropped), name) for name, its in runs.items())
    speed = min((stats.ratio(its.lines_per_cpu_second, theirs), name) for name, its in runs.items())
    report.target("banned", *dropped)
    report.target("lines", *speed)
