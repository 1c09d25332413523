"""Sender lookups and kernel recognition, on real guests. `make bench` runs this in the lab."""

import json
import statistics
import time

from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.kernels import output
from lab.network import HOST, OPEN_PORT, Network
from lab.paths import LOOKUPS
from lab.waiting import wait_for


def crowded_guest(network, processes, sockets):
    """A guest with a sender of uid 501 that is neither among its oldest nor its youngest."""
    guest = Guest(network, Shape("6.1", memory_mib=1024)).await_shell()
    guest.run(f"hoard {processes // 2} {sockets // 2}", timeout=600)
    sender = guest.spawn(f"stream tcp {HOST} {OPEN_PORT} 1 2 600000", 501)
    wait_for(lambda: "socket" in guest.run(f"ls -l /proc/{sender.pid}/fd"), "the sender's socket")
    guest.run(f"hoard {processes // 2} {sockets // 2}", timeout=600)
    return guest, sender.pid


def case(guest, sender, method, rule, denied=True, every_socket=False):
    fields = {"qmp": str(guest.qmp), "sender": sender, "method": method, "rule": rule}
    return fields | {"denied": denied, "every_socket": every_socket}


def microseconds(cases):
    return json.loads(output(LOOKUPS, "time", json.dumps(cases)))


def traversals(network):
    guest, sender = crowded_guest(network, 500, 500)
    print("\nTraversal, per verdict (500 processes, 500 sockets)")
    print(f"{'case':<34}{'full':>11}{'optimized':>12}{'ratio':>8}")
    for name, rule, denied in [
        ("pid rule, from that process", f"deny pid {sender}", True),
        ("pid rule, from a bystander", "deny pid 1", False),
        ("uid rule, from that user", "deny uid 501", True),
        ("uid rule, from a bystander", "deny uid 666", False),
    ]:
        full, optimized = microseconds(
            [case(guest, sender, m, rule, denied) for m in ("full", "optimized")]
        )
        print(f"{name:<34}{full:>8.1f} us{optimized:>9.1f} us{full / optimized:>8.1f}")
    guest.stop()


def judged(met):
    return "met" if met else "MISSED"


def hoarding_guest(network, processes, sockets):
    """A guest in which one process, neither old nor young, holds all the sockets."""
    guest = Guest(network, Shape("6.1", memory_mib=1024)).await_shell()
    guest.run(f"hoard {processes // 2} 0", timeout=600)
    guest.run(f"hoard 1 {sockets}", timeout=600)
    holder = guest.youngest("hoard")
    guest.run(f"hoard {processes // 2} 0", timeout=600)
    return guest, holder


def constant_time(network):
    print("\nHash tables, per verdict (large: 1,000 processes, 5,000 sockets; small: 50 and 250)")
    print(f"{'case':<30}{'large':>10}{'full':>12}{'faster':>8}  {'>=50':<7}", end="")
    print(f"{'small':>9}{'slower':>8}  <=2")
    for boot, rows in [
        (crowded_guest, [("pid rule", "deny pid {}", False), ("uid rule", "deny uid 501", False)]),
        (
            hoarding_guest,
            [
                ("one holder, its newest socket", "deny pid {}", False),
                ("one holder, any socket", "deny pid {}", True),
            ],
        ),
    ]:
        large, small = boot(network, 1000, 5000), boot(network, 50, 250)
        for name, rule, every_socket in rows:
            runs = [(large, "tables"), (large, "full"), (small, "tables")]
            cases = [
                case(guest, pid, m, rule.format(pid), True, every_socket)
                for (guest, pid), m in runs
            ]
            ours, full, at_50 = microseconds(cases)
            print(
                f"{name:<30}{ours:>7.2f} us{full:>9.1f} us{full / ours:>8.0f}"
                f"  {judged(full >= 50 * ours):<7}"
                f"{at_50:>6.2f} us{ours / at_50:>8.2f}  {judged(ours <= 2 * at_50)}"
            )
        large[0].stop()
        small[0].stop()


def recognition(network):
    guests = [Guest(network, Shape("6.1", memory_mib=mib)).await_shell() for mib in (512, 16384)]
    for guest in guests:
        guest.monitor("stop")
    resident = [guest.resident_bytes() for guest in guests]
    agent, times = Agent().start(), [[], []]
    for _ in range(9):
        for guest, its_times in zip(guests, times, strict=True):
            start = time.monotonic()
            assert agent.protect(guest)["kernel"] == guest.release
            its_times.append(time.monotonic() - start)
            agent("vm", "unprotect", "web")
    small, large = (1000 * statistics.median(its_times) for its_times in times)
    grown = sum(guest.resident_bytes() for guest in guests) - sum(resident)
    print("\nvm protect, until the kernel is recognised (median of 9)")
    print(f"512 MiB {small:.0f} ms, 16 GiB {large:.0f} ms, ratio {large / small:.2f}", end="")
    print(f"  <=2 {judged(large <= 2 * small)}")
    print(f"resident memory grew by {grown} bytes  {judged(not grown)}")
    agent.close()
    for guest in guests:
        guest.stop()


def main():
    network = Network()
    traversals(network)
    constant_time(network)
    recognition(network)


if __name__ == "__main__":
    main()
