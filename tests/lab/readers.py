"""Other people's programs, reading what xFilter writes."""

import json
import re
import subprocess

from .kernels import output
from .paths import PROMTOOL


def tshark(capture, *fields):
    """A list of those fields for each packet."""
    options = [option for field in fields for option in ("-e", field)]
    packets = json.loads(output("tshark", "-n", "-r", capture, "-T", "json", *options))
    return [[one["_source"]["layers"].get(field, [None])[0] for field in fields] for one in packets]


def metrics(text):
    """The samples by name and labels, once promtool has found no fault."""
    done = subprocess.run(
        [PROMTOOL, "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    return {name: float(value) for name, value in re.findall(r"^(\w.*) (\S+)$", text, re.M)}
