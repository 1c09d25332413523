"""Puts the tables and plots of the latest full runs into docs/performance.md."""

import re
import shutil
import sys

from lab.paths import FIGURES, REPO

from .targets import TARGETS

PAGE = REPO / "docs/performance.md"
# A marker, and the table below it.
TABLE = re.compile(r"(<!-- table: (\S+) -->\n\n)((?:\|.*\n)*)")


def with_earlier_targets(old, new):
    rows = {row.split("|")[1].strip(): row for row in (old + new).splitlines(keepends=True)}
    order = ["measure", "---", *(target.measure for target in TARGETS.values())]
    return "".join(rows[measure] for measure in order if measure in rows)


def renewed(page, folder):
    """A table or a target that has not been measured stays."""

    def table(found):
        measured = folder / f"{found[2]}.md"
        if not measured.exists():
            return found[0]
        new = measured.read_text()
        return found[1] + (with_earlier_targets(found[3], new) if found[2] == "targets" else new)

    return TABLE.sub(table, page)


if __name__ == "__main__":
    if not (FIGURES / "targets.md").exists():
        sys.exit("Nothing has been measured in full; run make bench first.")
    PAGE.write_text(renewed(PAGE.read_text(), FIGURES))
    for plot in FIGURES.glob("*.svg"):
        shutil.copyfile(plot, PAGE.with_name(plot.name))
