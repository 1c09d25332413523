"""How soon a rule is in force on every host, what that costs, and a start in a large fleet."""

import datetime
import itertools
import re
import shutil
import tempfile
import time
import uuid
from pathlib import Path

from lab.agent import Agent
from lab.etcd import Etcd, Member
from lab.native import Native
from lab.network import HOST
from lab.paths import CACHE
from lab.waiting import wait_for

from . import stats

SIZES = (1, 5, 10, 20)
VMS, RULES_EACH = 10_000, 10
ports = itertools.count(10_000)


def on_disk(agent, disk):
    """The lab's scratch space is in memory, where writing through costs nothing."""
    agent.state_dir = Path(tempfile.mkdtemp(dir=disk))
    agent.environment["XFILTER_STATE_DIR"] = str(agent.state_dir)
    # The datagrams that check the rules would look like a scan.
    agent.config.write_text(f'[policy]\nignore = ["{HOST}"]')
    return agent


def time_of(event):
    return datetime.datetime.fromisoformat(event["time"]).timestamp()


def cpu_ms(processes):
    """With that of threads that have ended."""
    return 1000 * sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def spread_ms(agents, vms, *flags):
    """From the start of the command until the last agent says that the rule is in force."""
    port, start = next(ports), time.time()
    rule = agents[0].json("rule", "add", *flags, f"deny port {port}")["id"]
    # Asking them sooner would slow them down.
    time.sleep(0.5)

    def heard(agent):
        return [time_of(it) for it in agent.events("rule-added") if it["rule"]["id"] == rule]

    last = max(wait_for(lambda it=agent: heard(it), "the rule")[0] for agent in agents)
    assert not any(vm.reaches(port) for vm in vms)
    assert vms[-1].reaches(port + 30_000)
    return 1000 * (last - start)


def cost_ms(etcd, agents, changes=40):
    """Of one change to a VM that no agent has, for etcd and for an agent that hears of it."""
    groups = [list(etcd.processes.values()), [agents[-1].process]]

    def spent(work):
        before, start = [cpu_ms(group) for group in groups], time.monotonic()
        work()
        took = time.monotonic() - start
        return [cpu_ms(group) - was for group, was in zip(groups, before, strict=True)], took

    def change():
        for _ in range(changes):
            agents[0].add_rule(f"deny vm {uuid.uuid4()}")
            time.sleep(0.05)

    busy, took = spent(change)
    idle, _ = spent(lambda: time.sleep(took))
    return [(more - less) / changes for more, less in zip(busy, idle, strict=True)]


def spreading(network, report, disk):
    etcd, alone = Etcd(3, folder=disk), on_disk(Agent(), disk).start()
    vms = [Native(network, str(uuid.uuid4())) for _ in range(SIZES[-1] + 1)]
    alone.protect(vms[-1])
    agents, rows, costs = [], [], []
    for size in SIZES:
        for n in range(len(agents), size):
            agents.append(on_disk(Member(etcd, f"hv{n}"), disk).start().connected())
            agents[-1].protect(vms[n], f"vm{n}")
        cases = {"fleet": (agents, vms[:size], "--fleet"), "alone": ([alone], vms[-1:])}
        times = stats.in_random_order(
            cases, report.rounds(15, 3), lambda it, of=cases: spread_ms(*of[it])
        )
        its = [cost_ms(etcd, agents) for _ in range(report.rounds(4, 2))]
        costs += [(size, *cost) for cost in its]
        spread, ratio = stats.mean(times["fleet"]), stats.ratio(times["fleet"], times["alone"])
        etcd_ms = stats.mean([cost[0] for cost in its])
        rows.append(
            [size, f"{spread:.0f}", f"{max(times['fleet']):.0f}", f"{ratio:.1f}", f"{etcd_ms:.1f}"]
        )
    head = ["agents", "ms", "worst", "over one host without etcd", "etcd's CPU for a change, ms"]
    report.table("fleet-spread", "A rule for the fleet, until it is in force on all", head, rows)
    report.target("fleet", spread, f"worst {max(times['fleet']):.0f}")
    sizes, etcd_costs, _ = zip(*costs, strict=True)
    listening = stats.mean([cost for size, _, cost in costs if size > 1])
    rows = [["etcd, for each further agent", f"{stats.slope(sizes, etcd_costs):.3f}"]]
    rows.append(["an agent that it does not concern", f"{listening:.2f}"])
    report.table("fleet-cost", "CPU for a change", ["", "ms"], rows)
    for agent in [*agents, alone]:
        agent.close()
    for part in [*vms, etcd]:
        part.stop()


def start(agent):
    """Seconds until it serves and until it is in step, etcd's CPU seconds, and its memory in MB."""
    etcd = agent.etcd.processes.values()
    before, began = cpu_ms(etcd), time.time()
    agent.start()
    served = datetime.datetime.fromisoformat(
        re.findall(r"(\S+) +INFO listening", agent.log_text())[-1]
    )
    in_step = time_of(agent.await_event("fleet-connected", timeout=300))
    peak = int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent.process.pid}/status").read_text())[1]
    )
    result = [served.timestamp() - began, in_step - began, (cpu_ms(etcd) - before) / 1000]
    result += [peak / 1000, agent.resident_bytes() / 1e6]
    agent.stop()
    return result


def starting(report, disk):
    empty, full, names = Etcd(3, folder=disk), Etcd(3, folder=disk), itertools.count()
    old = on_disk(Member(full, "old"), disk).start().connected()
    lines = (
        f"deny ip 198.51.100.{n} vm {vm} uid 501\n"
        for vm in (uuid.uuid4() for _ in range(VMS))
        for n in range(RULES_EACH)
    )
    began = time.monotonic()
    old("rule", "import", "-", input="".join(lines))
    wait_for(lambda: "unsent_changes 0" in old("metrics"), "etcd to take the rules", 600, 1)
    facts = [["importing them, until etcd has all", f"{time.monotonic() - began:.0f} s"]]
    del old.environment["XFILTER_TRACE"]
    (old.folder / "trace").unlink()
    old.stop()

    def measure(case):
        if case == "a restart":
            return start(old)
        agent = on_disk(Member(empty if "empty" in case else full, f"hv{next(names)}"), disk)
        return start(agent)

    cases = ["joining an empty fleet", "joining", "a restart"]
    results = stats.in_random_order(cases, report.rounds(5, 2), measure)
    specs = [".2f", ".2f", ".2f", ".0f", ".1f"]
    rows = [
        [
            case,
            *(
                f"{stats.mean(it):{spec}}"
                for it, spec in zip(zip(*its, strict=True), specs, strict=True)
            ),
        ]
        for case, its in results.items()
    ]
    head = ["", "serves after, s", "in step after, s", "etcd's CPU, s", "peak MB", "MB after"]
    report.table("fleet-start", f"A start with {VMS * RULES_EACH:,} rules in the fleet", head, rows)

    late = on_disk(Member(full, "late"), disk)
    del late.environment["XFILTER_TRACE"]
    late.start().connected()
    began = time.monotonic()
    assert len(late.rules()) == VMS * RULES_EACH
    facts.append(["`rule list --json`", f"{time.monotonic() - began:.1f} s"])
    late.close()
    facts.append(
        ["`fleet.db` on each host", f"{(late.state_dir / 'fleet.db').stat().st_size / 1e6:.0f} MB"]
    )
    facts.append(["etcd's database", f"{max(it['dbSize'] for it in full.statuses()) / 1e6:.0f} MB"])
    report.table("fleet-size", "With those rules, measured once", ["", ""], facts)
    empty.stop()
    full.stop()


def run(network, report):
    disk = tempfile.mkdtemp(prefix="fleet-", dir=CACHE)
    try:
        with network.sniffing():
            spreading(network, report, disk)
        starting(report, disk)
    finally:
        shutil.rmtree(disk)
