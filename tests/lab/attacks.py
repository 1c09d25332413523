"""What the tests of every kind of attack share."""

import contextlib
import json

from .network import HOST, OPEN_PORT

# An emulated guest sends fewer than the default's 20,000 packets a second.
LOW_FLOOD_THRESHOLD = "[policy]\nflood.packets-per-second = { suspect = 1500, confirm = 750 }\n"


@contextlib.contextmanager
def bystanders(guest, uid, host=HOST):
    """Another process of that user, and another user, keep their connections and open more."""
    transfer = guest.spawn(f"stream tcp {host} {OPEN_PORT} 2000 100000 50", uid)
    clients = [guest.spawn(f"client {host} {OPEN_PORT} 50000 20", who) for who in (uid, 502)]
    yield
    guest.network.await_traffic()
    reports = [json.loads(client.stop()) for client in clients]
    assert all(r["opened"] > 10 and r["lost"] == r["refused"] == 0 for r in reports), reports
    assert transfer.is_running()


def only_incident(agent, detector):
    (incident,) = agent.json("incident", "list")
    assert incident["detector"] == detector
    return incident


def assert_nothing_more_arrives(agent, network, is_attack, hits=20):
    """While the one rule stops so many more packets."""

    def await_hits():
        (rule,) = agent.rules()
        agent.await_rule(lambda later: later["hits"] >= rule["hits"] + hits)
        return sum(map(is_attack, network.seen()))

    arrived = await_hits()
    assert arrived > 0
    assert await_hits() == arrived
