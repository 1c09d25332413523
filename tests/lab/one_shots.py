"""Senders that only the probe can name, as their sockets are gone or their ports are shared."""

import collections

from .network import OPEN_PORT, SILENT_HOST
from .waiting import wait_for

KINDS = ["datagram", "fragmented", "segmented", "handed_port", "shared_port", "disconnected"]
DENIED, INNOCENT = 501, 502


def arrivals(network, guest):
    """How many of its datagrams have reached the target, by user."""
    own = (it for it in network.seen() if it.src == guest.address and it.proto == 17)
    return collections.Counter(500 + (it.traffic_class >> 2) for it in own)


def send_at_once(kind, count):
    """Both users, to the same address and port."""
    each = f"oneshot {kind} {SILENT_HOST} {OPEN_PORT} 1 {count} 500"
    return f"as {DENIED} {each} & as {INNOCENT} {each} && wait $!"


def assert_only_the_innocent_arrives(guest, kind, count=200):
    """Under a rule against the denied user."""
    network = guest.network
    network.forget()
    guest.run(send_at_once(kind, count), timeout=600)
    wait_for(lambda: arrivals(network, guest)[INNOCENT] >= count, "the other user's datagrams", 10)
    assert arrivals(network, guest) == {INNOCENT: count}


def assert_a_scan_names_its_user(agent, guest, kind):
    scanner = guest.spawn(f"oneshot {kind} {SILENT_HOST} 1 6000 600000 0", DENIED)
    rule = agent.await_rule(lambda rule: rule["hits"] > 100)
    assert (rule["uid"], rule["unattributed"]) == (DENIED, False)
    assert rule["pid"] in (None, scanner.pid) and len(guest.network.probed()) <= 100
    scanner.stop("KILL")
