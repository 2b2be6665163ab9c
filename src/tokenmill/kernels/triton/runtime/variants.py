"""Keeps the variants of a kernel few and known, so that all can be compiled before the first request.

Triton compiles anew for an integer that is 1 or a multiple of 16, and `do_not_specialize` does not reach into tuples.
"""

from collections.abc import Iterable
from typing import TypeVar

import triton
import triton.language as tl

from ....runtime.devices import rehearsing

Plan = TypeVar("Plan")


def varying(count: int) -> int:
    """Passes a count that differs between batches, as an odd number above 1. A kernel gets it back by `count_of`."""
    return 2 * count + 3


@triton.jit
def count_of(passed: tl.tensor) -> tl.tensor:
    return (passed >> 1) - 1


def plans_to_run(chosen: Plan, others: Iterable[Plan]) -> Iterable[Plan]:
    """Returns the `chosen` tiling. A rehearsal also runs the `others`, which batches of other sizes would choose."""
    return dict.fromkeys([*others, chosen]) if rehearsing.get() else [chosen]
