"""Scheduling for models with recurrent layers, whose state cannot be cut back to a shorter prefix as pages can.

A sequence resumes only where a snapshot of that state was kept. Steps pause to take one at the two places where others
are likely to go on from: where a prompt leaves those before it, and at the end of its last full page.
"""

from collections.abc import Hashable

from ..cache import PAGE_SIZE, PagePool, SlotPool
from .scheduler import S, ScheduledTokens, Scheduler


class SnapshotScheduler(Scheduler[S]):
    def __init__(self, pool: PagePool, slots: SlotPool, step_tokens: int, max_sequences: int) -> None:
        super().__init__(pool, step_tokens, max_sequences)
        self._slots = slots
        self._pauses: dict[S, set[int]] = {}  # of each sequence that has a slot
        self._backups: dict[S, int] = {}  # of the state before a widened span
        self._awaited: set[Hashable] = set()  # prefixes that will have a snapshot after this step

    def schedule(self) -> list[ScheduledTokens[S]]:
        self._awaited.clear()
        return super().schedule()

    def widen(self, span: ScheduledTokens[S], count: int) -> ScheduledTokens[S]:
        self._backups[span.sequence] = self._slots.duplicate(span.sequence.slot)
        return super().widen(span, count)

    def settle(self, span: ScheduledTokens[S], valid: int) -> None:
        """State that has seen a wrong token gives way to its backup. The next step repeats the right ones."""
        sequence = span.sequence
        if (spare := self._backups.pop(sequence, None)) is not None:
            if valid < span.stop:
                sequence.slot, spare, valid = spare, sequence.slot, span.start
            self._slots.give_back(spare)
        super().settle(span, valid)
        if valid in self._pauses[sequence]:
            self._slots.save(sequence.prefixes[valid // PAGE_SIZE], sequence.slot)

    def start_over(self) -> None:
        super().start_over()
        self._slots.forget()

    def _span(self, sequence: S, stop: int) -> ScheduledTokens[S]:
        pauses = self._pauses[sequence]
        span = super()._span(sequence, min([stop, *(pause for pause in pauses if pause > sequence.computed)]))
        if span.stop in pauses:
            self._awaited.add(sequence.prefixes[span.stop // PAGE_SIZE])
        return span

    def _can_start(self, sequence: S) -> bool:
        if sequence.prefixes[-1] in self._awaited:
            return False
        shared = len(sequence.pages)
        kept = next((pages for pages in range(shared, 0, -1) if sequence.prefixes[pages] in self._slots), 0)
        self.pool.give_back(sequence.pages[kept:])
        del sequence.pages[kept:], sequence.prefixes[kept + 1 :]
        if not super()._can_start(sequence):
            return False
        sequence.slot = self._slots.resume(sequence.prefixes[kept]) if kept else self._slots.take()
        ends = shared, (len(sequence.tokens) - 1) // PAGE_SIZE
        self._pauses[sequence] = {pages * PAGE_SIZE for pages in ends if pages > kept}
        return True

    def _release(self, sequence: S) -> None:
        if self._pauses.pop(sequence, None) is not None:
            self._slots.give_back(sequence.slot)
        if sequence in self._backups:
            self._slots.give_back(self._backups.pop(sequence))
        super()._release(sequence)
