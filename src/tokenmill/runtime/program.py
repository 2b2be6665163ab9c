"""A run of launches, laid out in memory for the thread team.

Each launch is a row of 64-bit words: a header, then the kernel's arguments. Rows follow one another.
"""

from array import array
from collections.abc import Callable
from typing import NamedTuple

ENTRY = 0  # the address of the kernel
TASKS = 1
WORDS = 2  # of this row
CLAIMED = 3  # the counter behind `claim`, zeroed before each run
HEADER = 4


class Code(NamedTuple):
    """A kernel, compiled for one layout of its arguments."""

    entry: int
    description: str
    pointer_slots: list[int]  # which arguments are addresses, in the order of their tensors
    run: Callable[["Program", int], None]  # runs a program of such launches on so many threads


class Program:
    def __init__(self, words: "array[int] | None" = None, scratch_bytes: int = 0) -> None:
        self.words = array("q") if words is None else words
        self.scratch_bytes = scratch_bytes

    def add(self, entry: int, tasks: int, slots: list[int], scratch_bytes: int) -> None:
        self.words.extend([entry, tasks, HEADER + len(slots), 0, *slots])
        self.scratch_bytes = max(self.scratch_bytes, scratch_bytes)
