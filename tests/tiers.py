"""`make test` takes some values of a grid, and `make test-all` all."""

import pytest


def mostly_exhaustive(values, *usual):
    """Parameters, of which only those are usual whose text is among `usual`."""
    assert set(usual) <= set(map(str, values)), "a usual value is not in the grid"
    return [pytest.param(value, marks=() if str(value) in usual else pytest.mark.exhaustive) for value in values]
