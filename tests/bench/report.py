"""Prints the results, and keeps those of a full run for `make bench-publish`."""

import os
import platform
import re
from pathlib import Path

import matplotlib
import numpy
from lab.guest import HAS_KVM
from lab.kernels import output
from lab.paths import FIGURES
from matplotlib.figure import Figure

from .targets import TARGETS

# Terms of a factorial model below this share of the variation are summed up in one row.
SMALLEST_SHARE = 0.01


def markdown(head, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def hardware():
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    spectre = Path("/sys/devices/system/cpu/vulnerabilities/spectre_v2").read_text()
    qemu = re.search(r"version (\S+)", output("qemu-system-x86_64", "--version"))[1]
    return [
        ["CPU", f"{os.cpu_count()} cores of {cpu}"],
        ["host", f"Linux {platform.release().split('-')[0]}; {spectre.split(';')[0].strip()}"],
        ["guests", f"Debian's 6.1 under QEMU {qemu}, {'with KVM' if HAS_KVM else 'emulated'}"],
    ]


class Report:
    def __init__(self, is_quick):
        self.is_quick, self._targets = is_quick, {}
        self.folder = FIGURES / "quick" if is_quick else FIGURES
        (self.folder / "targets").mkdir(parents=True, exist_ok=True)
        self.table("hardware", "The machine", ["", ""], hardware())

    def rounds(self, full, quick):
        return quick if self.is_quick else full

    def table(self, name, title, head, rows):
        rows = [[str(cell) for cell in row] for row in rows]
        (self.folder / f"{name}.md").write_text(markdown(head, rows))
        widths = [max(len(row[at]) for row in [head, *rows]) for at in range(len(head))]
        print(f"\n{title}")
        for row in [head, *rows]:
            print("  ".join(map(str.ljust, row, widths)).rstrip())

    def effects(self, name, title, analysis, unit, show):
        terms, error = analysis
        large = [term for term in terms if term.share >= SMALLEST_SHARE or len(term.factors) == 1]
        rest = [term.share for term in terms if term not in large]
        rows = [[" with ".join(it.factors), show(it.effect), f"{it.share:.1%}"] for it in large]
        rows.append([f"{len(rest)} smaller interactions", "", f"{sum(rest):.1%}"])
        rows.append(["experimental error", "", f"{error:.1%}"])
        self.table(name, title, ["factor", unit, "share of the variation"], rows)

    def target(self, name, estimate, note=""):
        target = TARGETS[name]
        figure, verdict = f"{estimate:.{target.digits}f}", target.verdict(estimate)
        self._targets[name] = row = [target.measure, str(target), figure, verdict, note]
        (self.folder / "targets" / name).write_text("\t".join(row))

    def plot(self, name, y_label, panels):
        """`panels` has, by the label of an x axis and then by line, the estimate at each x."""
        figure = Figure(figsize=(3.4 * len(panels), 3.6), layout="constrained")
        all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (x_label, lines) in zip(all_axes, panels.items(), strict=True):
            for label, points in lines.items():
                values, low, high = numpy.transpose(list(points.values()))
                errors = [values - low, high - values]
                axes.errorbar(list(points), values, errors, label=label, fmt=".-", capsize=2)
            axes.set_xlabel(x_label)
            axes.grid(alpha=0.3)
        all_axes[0].set_ylabel(y_label)
        self._save(name, figure, axes)

    def timeline(self, name, y_label, seconds, lines, areas):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        axes = figure.subplots()
        for label, values in areas.items():
            axes.fill_between(seconds, values, label=label, step="pre", color="0.8", linewidth=0)
        for label, values in lines.items():
            axes.step(seconds, values, label=label, linewidth=1)
        axes.set(xlabel="seconds", ylabel=y_label, xlim=(0, seconds[-1]), ylim=(0, None))
        axes.grid(alpha=0.3)
        self._save(name, figure, axes)

    def _save(self, name, figure, axes):
        figure.legend(*axes.get_legend_handles_labels(), loc="upper center", ncols=3, frameon=False)
        figure.get_layout_engine().set(rect=(0, 0, 1, 0.85))
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(self.folder / f"{name}.svg", metadata=metadata)

    def finish(self):
        head = ["measure", "target", "measured", "", ""]
        if self._targets:
            rows = [self._targets[name] for name in TARGETS if name in self._targets]
            self.table("targets", "Targets, with 95% intervals", head, rows)
        # What is published has the latest row of each target, from whichever run made it.
        kept = (self.folder / "targets" / name for name in TARGETS)
        rows = [file.read_text().split("\t") for file in kept if file.exists()]
        (self.folder / "targets.md").write_text(markdown(head, rows))
        print(f"\nTables and plots are in {self.folder}.")
