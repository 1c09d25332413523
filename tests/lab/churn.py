"""Many short-lived senders on a few ports, and whom the agent names for each."""

from .network import OPEN_PORT

WORKERS = 5
AGENT_FLAGS = ("--log-senders", "--widest-rule", "process")


def assert_nobody_wrong_is_named(agent, guest, rounds):
    """Returns the number of lookups. The agent must run with AGENT_FLAGS."""
    # Each flow is then looked up, and none counts as a scan.
    for uid in range(1000, 1000 + WORKERS):
        agent.add_rule(f"allow uid {uid}")
    guest.run(f"churn 2001:db8:1:: {OPEN_PORT} {WORKERS} {rounds} >/tmp/churn", timeout=900)
    lines = map(str.split, guest.pipe("cat /tmp/churn").decode().splitlines())
    truth = {address: (kind, int(pid), int(uid)) for kind, address, pid, uid in lines}

    lookups = [sender for sender in agent.senders() if sender["dst"] in truth]
    wrong = [
        s
        for s in lookups
        if s.get("pid") not in (None, truth[s["dst"]][1])
        or s.get("uid") not in (None, truth[s["dst"]][2])
    ]
    first = {sender["dst"]: sender for sender in reversed(lookups)}
    live = [address for address, (kind, *_) in truth.items() if kind == "live-tcp"]
    named = sum(first[address]["kind"] == "process" for address in live)
    print(
        f"{len(lookups)} lookups, {len(wrong)} wrong; {named} of {len(live)} live TCP senders named"
    )
    assert wrong == []
    assert named >= 0.999 * len(live)
    return len(lookups)
