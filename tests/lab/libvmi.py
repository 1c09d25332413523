"""LibVMI, which Debian does not package."""

import ctypes
import functools
from pathlib import Path

import pytest

NAME = "libvmi.so.0"


@functools.cache
def find():
    """Where the dynamic loader finds it, as it would for the agent, or None."""
    try:
        ctypes.CDLL(NAME)
    except OSError:
        return None
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next(Path(path).with_name(NAME) for path in mapped if NAME in path)


def require():
    if not find():
        pytest.skip(f"{NAME} is not installed, and Debian has no package of it")
