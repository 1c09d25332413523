"""Sender lookups, measured on real guests. `make bench` runs this inside the lab."""

import json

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


def main():
    network = Network()
    traversals(network)


if __name__ == "__main__":
    main()
