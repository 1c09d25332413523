"""The time of one verdict as processes, sockets and rules grow, and beside LibVMI."""

import json
import subprocess
from pathlib import Path

from lab import libvmi
from lab.guest import Guest, Shape
from lab.kernels import output
from lab.network import HOST, OPEN_PORT
from lab.paths import LOOKUPS
from lab.waiting import wait_for

from . import server, stats
from .targets import judged
from .wire import program

METHODS = {"full": "full traversal", "optimized": "optimized traversal", "tables": "hash tables"}
STEPS = {"processes": range(100, 501, 100), "sockets": range(100, 501, 100)}
STEPS["rules"] = [1, 25, 50, 75, 100]
PAPER_NS = {"processes": 31, "sockets": 83, "rules": 160}
SENDER = 600


def boot(network):
    return Guest(network, Shape("6.1", memory_mib=1024)).await_shell()


def start_sender(guest):
    sender = guest.spawn(f"stream tcp {HOST} {OPEN_PORT} 1 2 6000000", SENDER)
    wait_for(lambda: "socket" in guest.run(f"ls -l /proc/{sender.pid}/fd"), "the sender's socket")
    return sender.pid


def case(guest, sender, method, rules, denied=False, every_socket=False):
    fields = {"qmp": str(guest.qmp), "sender": sender, "method": method, "rules": rules}
    return fields | {"denied": denied, "every_socket": every_socket}


def microseconds(cases, rounds):
    """For each case, a time from each round."""
    return json.loads(output(LOOKUPS, "time", json.dumps(cases), str(rounds)))


def growth(guest, report):
    """As in the paper: the rules name nobody, or for sockets the user who holds them."""
    times = {}
    for grown, counts in STEPS.items():
        guest.end_jobs()
        sender = start_sender(guest)
        for count in counts:
            if grown != "rules":
                server.crowd(guest, *((100, 0) if grown == "processes" else (0, 100)))
            rules = server.rules(count if grown == "rules" else 1)
            cases = [case(guest, sender, method, rules) for method in METHODS]
            measured = microseconds(cases, report.rounds(30, 5))
            times |= {(grown, it, count): its for it, its in zip(METHODS, measured, strict=True)}
    panels = {
        grown: {
            name: {count: stats.mean(times[grown, method, count]) for count in counts}
            for method, name in METHODS.items()
        }
        for grown, counts in STEPS.items()
    }
    report.plot("lookups", "µs a verdict", panels)

    def each_adds(grown, method):
        # The times at one size come from one moment, so together they make one point.
        points = [(x, 1000 * stats.mean(times[grown, method, x]).value) for x in STEPS[grown]]
        return f"{stats.slope(*zip(*points, strict=True)):.1f}"

    rows = [[it, *(each_adds(it, method) for method in METHODS), PAPER_NS[it]] for it in STEPS]
    head = ["ns for each of the", *METHODS.values(), "the paper"]
    report.table("lookups", "What a verdict's time grows by", head, rows)


def beside_libvmi(guest, report):
    if not libvmi.find():
        print(f"\n{libvmi.NAME} is not installed, so nothing is compared with it.")
        return
    guest.end_jobs()
    sender = start_sender(guest)
    server.crowd(guest, 500, 500)
    processes = len(guest.run("ls -d /proc/[0-9]*").split())
    descriptors = Path(f"/proc/{guest.process.pid}/fd").iterdir()
    ram = next(it for it in descriptors if "memfd:memory-backend" in str(it.readlink()))
    profile = subprocess.check_output([LOOKUPS, "placed", guest.qmp])
    walk = program("libvmi_walk", *output("pkg-config", "--cflags", "--libs", "libvmi").split())

    def measure(who):
        if who == "xFilter":
            return min(microseconds([case(guest, sender, "full", server.rules(1))], 3)[0])
        found = json.loads(subprocess.check_output([walk, ram, who], input=profile))
        assert abs(found["processes"] - processes) < 10 and found["sockets"] > 500, found
        return found["microseconds"]

    names = {"xFilter": "xFilter", "fresh": "LibVMI", "stale": "LibVMI, from its stale caches"}
    times = stats.in_random_order(names, report.rounds(20, 4), measure)
    ratios = {who: stats.ratio(its, times["xFilter"]) for who, its in times.items()}
    rows = [
        [name, f"{stats.mean(times[who]):.0f}", f"{ratios[who]:.1f}" * (who != "xFilter")]
        for who, name in names.items()
    ]
    report.table("libvmi", "A full traversal", ["", "µs", "times xFilter's"], rows)
    report.target("libvmi", ratios["fresh"])


def crowded(guest, processes, sockets):
    """A sender that is neither among the guest's oldest processes nor its youngest."""
    guest.run(f"hoard {processes // 2} {sockets // 2}", timeout=600)
    sender = start_sender(guest)
    guest.run(f"hoard {processes // 2} {sockets // 2}", timeout=600)
    return sender


def hoarding(guest, processes, sockets):
    """The same, and it holds all the sockets."""
    guest.run(f"hoard {processes // 2} 0; hoard 1 {sockets}", timeout=600)
    holder = guest.youngest("hoard")
    guest.run(f"hoard {processes // 2} 0", timeout=600)
    return holder


def constant_time(large, small, report):
    rows = []
    for name, fill, every_socket in [
        ("sockets spread evenly", crowded, False),
        ("one holder, any of its sockets", hoarding, True),
    ]:
        large.end_jobs()
        small.end_jobs()
        senders = {large: fill(large, 1000, 5000), small: fill(small, 50, 250)}
        cases = [
            case(guest, senders[guest], method, [f"deny pid {senders[guest]}"], True, every_socket)
            for guest, method in [(large, "tables"), (large, "full"), (small, "tables")]
        ]
        ours, full, little = microseconds(cases, 40)
        faster, slower = stats.ratio(full, ours), stats.ratio(ours, little)
        verdict = judged(faster.low >= 50 and slower.high <= 2)
        rows.append([name, f"{stats.mean(ours):.2f}", f"{faster:,.0f}", f"{slower:.2f}", verdict])
    head = ["", "µs a verdict", "full traversal over that", "over the small guest's", ""]
    report.table("tables", "Hash tables in a large guest", head, rows)


def run(network, report):
    guest = boot(network)
    growth(guest, report)
    beside_libvmi(guest, report)
    if not report.is_quick:
        small = boot(network)
        constant_time(guest, small, report)
        small.stop()
    guest.stop()
