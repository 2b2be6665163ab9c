"""Decides which tokens each step computes. There are no tensors here.

A sequence is a list of tokens of which some are computed. Each step lets sequences catch up, oldest first, within one
budget of tokens. Prefill, chunked prefill, decode and recomputing after preemption are all that one case.
"""

import collections
from array import array
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from ..cache import PAGE_SIZE, PagePool


class Sequence:
    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = array("i", tokens)
        self.computed = 0  # tokens whose keys and values are in the cache
        self.pages = array("i")

    def pages_short(self) -> int:
        return -(-len(self.tokens) // PAGE_SIZE) - len(self.pages)


S = TypeVar("S", bound=Sequence)


class Span(NamedTuple, Generic[S]):
    """The positions of a sequence that one step computes."""

    sequence: S
    start: int
    stop: int


class Scheduler(Generic[S]):
    """No sequence may be longer than the whole pool. Then the oldest can always run, and all finish."""

    def __init__(self, pool: PagePool, step_tokens: int, max_sequences: int) -> None:
        self.pool = pool
        self.waiting: collections.deque[S] = collections.deque()
        self.running: list[S] = []
        self._step_tokens, self._max_sequences = step_tokens, max_sequences

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Span[S]]:
        spans: list[Span[S]] = []
        budget = self._step_tokens
        while budget and (len(spans) < len(self.running) or self._admit()):
            sequence = self.running[len(spans)]
            if not self._find_pages(sequence):
                break
            stop = min(len(sequence.tokens), sequence.computed + budget)
            spans.append(Span(sequence, sequence.computed, stop))
            budget -= stop - sequence.computed
        return spans

    def _admit(self) -> bool:
        if self.waiting and len(self.running) < self._max_sequences and self.waiting[0].pages_short() <= self.pool.free:
            self.running.append(self.waiting.popleft())
            return True
        return False

    def _find_pages(self, sequence: S) -> bool:
        """Preempts the youngest sequences until there is room. False if that came to `sequence` itself."""
        while sequence.pages_short() > self.pool.free:
            youngest = self.running[-1]
            self._evict(youngest)
            self.waiting.appendleft(youngest)
            if youngest is sequence:
                return False
        sequence.pages.extend(self.pool.take() for _ in range(sequence.pages_short()))
        return True

    def _evict(self, sequence: S) -> None:
        self.running.remove(sequence)
        self.pool.give_back(sequence.pages)
        sequence.pages, sequence.computed = array("i"), 0
