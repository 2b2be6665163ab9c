"""Decides which tokens each step computes. There are no tensors here.

A sequence is a list of tokens of which some are computed. Each step lets sequences catch up, oldest first, within one
budget of tokens. Prefill, chunked prefill, decode and recomputing after preemption are all that one case.

A page is published as soon as it is scheduled to be filled: a step writes all its keys before it reads any, so the
sequences that follow in the same step can share it. That is how the samples of one prompt come to compute it once.
"""

import collections
from array import array
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from ..cache import PAGE_SIZE, PagePool


class Sequence:
    def __init__(self, tokens: Iterable[int], root: int = 0) -> None:
        self.tokens = array("i", tokens)
        self.computed = 0  # tokens whose keys and values are in the cache
        self.pages = array("i")
        self.prefixes = [root]  # the pool's names for no page, for its first page, for its first two, and so on
        self.slot = 0  # of its recurrent state, if the model has one
        self.found: int | None = None  # tokens that were in the cache when it first ran

    def reusable(self) -> int:
        """How many tokens may come from the cache. The last must be computed, for its logits."""
        return len(self.tokens) - 1

    def must_wait(self) -> bool:
        """For a sequence ahead of it."""
        return False

    def next_page(self) -> tuple[int, bytes]:
        """What the pool knows the first page without a name by."""
        start = (len(self.prefixes) - 1) * PAGE_SIZE
        return self.prefixes[-1], self.tokens[start : start + PAGE_SIZE].tobytes()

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
        self.preemptions = 0
        self._step_tokens, self._max_sequences = step_tokens, max_sequences

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Span[S]]:
        spans: list[Span[S]] = []
        budget = self._step_tokens
        while budget and (len(spans) < len(self.running) or self._admit()):
            sequence = self.running[len(spans)]
            if not self._find_pages(sequence):
                break
            spans.append(self._span(sequence, min(len(sequence.tokens), sequence.computed + budget)))
            budget -= spans[-1].stop - spans[-1].start
        return spans

    def reserve(self, sequence: S, count: int) -> int:
        """Finds room for up to `count` positions past its tokens, in pages that are free. Returns how many."""
        length = len(sequence.tokens)
        wanted = -(-(length + count) // PAGE_SIZE) - len(sequence.pages)
        sequence.pages.extend(self.pool.take() for _ in range(min(wanted, self.pool.free)))
        return min(count, len(sequence.pages) * PAGE_SIZE - length)

    def widen(self, span: Span[S], count: int) -> Span[S]:
        """Adds reserved positions, which may turn out to hold the wrong tokens."""
        return Span(span.sequence, span.start, span.stop + count)

    def settle(self, span: Span[S], valid: int) -> None:
        """After a step. The span's positions from `valid` on are taken back."""
        sequence = span.sequence
        sequence.computed = valid
        self._publish(sequence, valid)
        if (spare := -sequence.pages_short()) > 0:
            self.pool.give_back(sequence.pages[-spare:])
            del sequence.pages[-spare:]

    def start_over(self) -> None:
        """After a step that did not end: the pages that it was to fill are published, and hold nothing."""
        while self.running:
            self._preempt_youngest()
        self.pool.forget()

    def _span(self, sequence: S, stop: int) -> Span[S]:
        self._publish(sequence, stop)
        return Span(sequence, sequence.computed, stop)

    def _publish(self, sequence: S, stop: int) -> None:
        for page in sequence.pages[len(sequence.prefixes) - 1 : stop // PAGE_SIZE]:
            sequence.prefixes.append(self.pool.publish(*sequence.next_page(), page))

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_sequences or self.waiting[0].must_wait():
            return False
        sequence = self.waiting[0]
        while len(sequence.pages) < sequence.reusable() // PAGE_SIZE and (
            known := self.pool.share(*sequence.next_page())
        ):
            sequence.pages.append(known.page)
            sequence.prefixes.append(known.name)
        if not self._can_start(sequence):
            self._release(sequence)
            return False
        sequence.computed = len(sequence.pages) * PAGE_SIZE
        sequence.found = sequence.computed if sequence.found is None else sequence.found
        self.running.append(self.waiting.popleft())
        return True

    def _can_start(self, sequence: S) -> bool:
        """It holds the pages that it shares."""
        return sequence.pages_short() <= self.pool.free

    def _find_pages(self, sequence: S) -> bool:
        """Preempts the youngest sequences until there is room. False if that came to `sequence` itself."""
        while sequence.pages_short() > self.pool.free:
            if self._preempt_youngest() is sequence:
                return False
        sequence.pages.extend(self.pool.take() for _ in range(sequence.pages_short()))
        return True

    def _preempt_youngest(self) -> S:
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1
        return youngest

    def _release(self, sequence: S) -> None:
        self.pool.give_back(sequence.pages)
        sequence.pages, sequence.prefixes, sequence.computed = array("i"), sequence.prefixes[:1], 0
