"""Runs experiments in the lab: `python3 -m bench [--quick] [EXPERIMENT...]`."""

import argparse
import importlib
import sys
import time

from lab.network import Network

from .report import Report

QUICK = ["datapath", "native", "capture", "lookups", "web", "traffic", "footprint"]
QUICK += ["senders", "changes", "restart"]
FULL = [*QUICK, "sweeps", "recognition", "floods", "journal", "fleet", "covert", "jails", "link"]
# It needs a lab with Xen.
ALL = [*FULL, "xen"]


def main():
    parser = argparse.ArgumentParser(prog="bench")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter runs")
    parser.add_argument("experiments", nargs="*", help=f"some of {', '.join(ALL)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.experiments if name not in ALL]:
        parser.error(f"{unknown[0]!r} is no experiment; there are {', '.join(ALL)}")
    sys.stdout.reconfigure(line_buffering=True)
    network, report = Network(), Report(arguments.quick)
    for name in arguments.experiments or (QUICK if arguments.quick else FULL):
        start = time.monotonic()
        importlib.import_module(f"bench.{name}").run(network, report)
        print(f"\n({name} took {time.monotonic() - start:.0f} s)")
    report.finish()


main()
