"""Keeps `make test` short."""

import pytest


def one_quick(first, *others):
    """A parameter's values, of which all but the first are left to `make test-all`."""
    return [first, *(pytest.param(value, marks=pytest.mark.slow) for value in others)]
