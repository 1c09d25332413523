"""Where the lab finds the product and keeps its downloads."""

import os
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
XFILTER = REPO / "target/release/xfilter"
CACHE = Path(os.environ.get("XFILTER_LAB_CACHE", "/var/cache/xfilter-lab"))
