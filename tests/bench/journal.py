"""`xfilter lookup` over ten million flows, and the journal's size."""

import os
import statistics
import tempfile
import time
from pathlib import Path

from lab.agent import Agent
from lab.kernels import output
from lab.paths import CACHE, FILL

from .targets import judged

FLOWS = 10_000_000
SEARCHES = [
    ("victim and time", ["198.18.7.7", "3d ago"]),
    ("source, port and time", ["192.0.2.7", "3d ago", "--port", 25]),
    ("victim, any time", ["198.18.7.7"]),
    ("an absent address, any time", ["203.0.113.7"]),
    ("everything matches", ["--source", "0.0.0.0/0"]),
]


def evict(files):
    for file in files:
        with file.open() as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def milliseconds(prepare, *works):
    """The median of each, taken in turns."""
    times = [[] for _ in works]
    for _ in range(5):
        for work, its_times in zip(works, times, strict=True):
            prepare()
            start = time.monotonic()
            work()
            its_times.append(1000 * (time.monotonic() - start))
    return [statistics.median(its_times) for its_times in times]


def searches(folder, report):
    size = int(output(FILL, folder / "journal", str(FLOWS), str(1 << 30)))
    files, agent = list((folder / "journal").iterdir()), Agent()
    agent.environment["XFILTER_STATE_DIR"] = str(folder)
    agent.start()
    counted = [agent.json("lookup", "--source", net)["matches"] for net in ("0.0.0.0/0", "::/0")]
    assert sum(counted) == FLOWS

    def read():
        for file in files:
            file.read_bytes()

    rows = []
    for name, arguments in SEARCHES:

        def search(arguments=arguments):
            return agent.json("lookup", *arguments)["matches"]

        cold, cold_read = milliseconds(lambda: evict(files), search, read)
        warm, warm_read = milliseconds(lambda: None, search, read)
        rows.append([name, f"{search():,}", f"{warm:.0f}", f"{warm / warm_read:.1f}"])
        rows[-1] += [f"{cold:.0f}", f"{cold / cold_read:.1f}", judged(max(warm, cold) < 1000)]
    head = [f"in {size >> 20} MiB", "matches", "ms, cached", "ratio", "ms, from disk", "ratio", ""]
    report.table("journal", f"xfilter lookup over {FLOWS:,} flows", head, rows)
    agent.close()


def size_limit(folder):
    limit = 64 << 20
    most = int(output(FILL, folder, str(FLOWS), str(limit)))
    print(f"The same flows under a limit of 64 MiB took at most {most / 2**20:.2f} MiB", end="")
    print(f"  {judged(most <= limit)}")


def run(_, report):
    # The lab's own scratch folder is in memory.
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        searches(Path(scratch), report)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        size_limit(Path(scratch))
