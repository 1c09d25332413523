"""Whom the agent names for short-lived flows of several users, on a host that is overloaded."""

import collections
import contextlib
import os

from lab.agent import Agent
from lab.guest import Guest, Shape
from lab.network import OPEN_PORT
from lab.services import running

from .stats import Estimate

KINDS = ["datagram", "syn", "handed_port", "handed_port", "datagram"]
FIRST_UID = 1001
BUSY_LOOP = "timeout 900 sha256sum /dev/zero"


def run(network, report):
    each = report.rounds(20_000, 2000)
    guest, agent = Guest(network, Shape("6.1", cpus=2)), Agent().start("--log-senders")
    agent.protect(guest.await_shell())
    # Each flow is then looked up, and none counts as an attack.
    agent.replace_rules(f"allow uid {FIRST_UID + at}" for at in range(len(KINDS)))
    with contextlib.ExitStack() as stack:
        for _ in range(2 * os.cpu_count()):
            stack.enter_context(running(contextlib.nullcontext, BUSY_LOOP))
        jobs = {
            uid: guest.spawn(
                f"oneshot {kind} 2001:db8:1::{uid} {OPEN_PORT + 1} {each} {each} 1000", uid
            )
            for uid, kind in enumerate(KINDS, FIRST_UID)
        }
        for job in jobs.values():
            assert job.wait(timeout=900) == ""
    agent.await_verdicts("web")

    results = collections.defaultdict(set)
    for sender in agent.senders():
        uid = int(sender["dst"].rsplit(":", 1)[-1] or 0) if "db8:1::" in sender["dst"] else None
        if uid in jobs:
            is_right = sender.get("uid") == uid and sender.get("pid") in (None, jobs[uid].pid)
            result = sender["kind"] if is_right or sender["kind"] == "unknown" else "wrong"
            results[result].add((uid, sender["dst_port"]))
    flows = each * len(KINDS)
    nameless = flows - len(results["process"] | results["user"])
    counts = [flows, *(len(results[it]) for it in ("process", "user", "wrong")), nameless]
    head = ["flows", "by process", "by user", "wrong", "unknown, or not looked up"]
    report.table("senders", "Short-lived flows", head, [[f"{it:,}" for it in counts]])
    report.target("wrong", Estimate(*[len(results["wrong"])] * 3), f"of {flows:,}; a count")
    report.target("unknown", Estimate(*[100 * nameless / flows] * 3), "a count")
    agent.close()
    guest.stop()
