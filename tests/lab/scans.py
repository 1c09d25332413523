"""The scans that the tests, the demo and the benchmarks run."""


def nmap(kind, target, ports="1-1000"):
    family = "-6" if ":" in target else ""
    return f"nmap {family} -n -Pn {kind} -p {ports} --host-timeout 90s {target}"


def scan_until_blocked(agent, guest, command, uid):
    """Runs a scan until one more rule has been generated and has stopped some of it."""
    known = {rule["id"] for rule in agent.rules()}
    scanner = guest.spawn(command, uid)
    rule = agent.await_rule(lambda rule: rule["id"] not in known)
    agent.await_rule(lambda later: later["id"] == rule["id"] and later["hits"] > rule["hits"])
    return scanner, rule
