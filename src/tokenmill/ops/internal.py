"""What tokenmill's other packages may use of `ops` beyond its operators: argument checks, guards and allocation.

This is the only submodule of `ops` that they import. It is not in the manual, and its names may change in any release.
"""

from ._autograd import guarded
from ._cache import check_slots_to_write
from ._checks import (
    CODES,
    FLOAT32,
    FLOATS,
    INDICES,
    INT32_MAX,
    STORED,
    check,
    check_apart,
    check_choice,
    check_range,
    check_rows,
    check_starts,
    check_writable,
    number,
    optional,
)
from ._collective import summed_in_blocks
from ._dispatch import allocator, steps
from ._reorder import reorder
from ._rope_tables import axis_of_each_pair
from ._search import is_searched, searched

__all__ = [
    "CODES",
    "FLOAT32",
    "FLOATS",
    "INDICES",
    "INT32_MAX",
    "STORED",
    "allocator",
    "axis_of_each_pair",
    "check",
    "check_apart",
    "check_choice",
    "check_range",
    "check_rows",
    "check_slots_to_write",
    "check_starts",
    "check_writable",
    "guarded",
    "is_searched",
    "number",
    "optional",
    "reorder",
    "searched",
    "steps",
    "summed_in_blocks",
]
