"""Puts the tables and plots of the latest full runs into docs/performance.md."""

import re
import shutil
import sys

from lab.paths import FIGURES, REPO

PAGE = REPO / "docs/performance.md"
# A marker, and the table below it.
TABLE = re.compile(r"(<!-- table: (\S+) -->\n\n)(?:\|.*\n)*")


def renewed(page, folder):
    """A table that has not been measured stays."""

    def table(found):
        measured = folder / f"{found[2]}.md"
        return found[1] + measured.read_text() if measured.exists() else found[0]

    return TABLE.sub(table, page)


if __name__ == "__main__":
    if not (FIGURES / "targets.md").exists():
        sys.exit("Nothing has been measured in full; run make bench first.")
    PAGE.write_text(renewed(PAGE.read_text(), FIGURES))
    for plot in FIGURES.glob("*.svg"):
        shutil.copyfile(plot, PAGE.with_name(plot.name))
