"""Keeps `make test` short."""

import pytest


def spread(value):
    return value if isinstance(value, tuple) else [value]


def one_quick(first, *others):
    """A parameter's values, of which all but the first are left to `make test-all`."""
    return [first, *(pytest.param(*spread(value), marks=pytest.mark.slow) for value in others)]
