"""Keeps `make test` short."""

import pytest


def one_quick(first, *others):
    """A parameter's values, of which all but the first are left to `make test-all`."""
    return [first, *(pytest.param(value, marks=pytest.mark.slow) for value in others)]


def one_quick_row(first, *others):
    """The same, for several parameters."""
    return [first, *(pytest.param(*row, marks=pytest.mark.slow) for row in others)]
