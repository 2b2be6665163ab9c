"""The group of recurrent layers, whose state cannot be cut back to a shorter prefix as pages can."""

import collections
from dataclasses import dataclass

from .group import CachedSequence, CacheGroup
from .spec import PAGE_SIZE


@dataclass
class _State:
    slot: int
    pauses: set[int]  # the positions at which a snapshot is to be taken
    backup: int | None = None  # a slot with the state from before a step that has draft tokens


class RecurrentGroup(CacheGroup):
    """A sequence resumes only where a snapshot of the state was kept.

    Steps pause to take one at the two places where others are likely to go on from: where a prompt parts from earlier
    ones, and at the end of its last full page. Whoever runs the next step first carries out `copies`, in order.
    """

    def __init__(self, working_slots: int, snapshots: int) -> None:
        self.copies: list[tuple[int, int]] = []  # (source, target)
        self.awaited: set[bytes] = set()  # prefixes that will have a snapshot after the next step
        self._working_slots = working_slots
        self._most_snapshots = snapshots
        self._free = list(reversed(range(working_slots + snapshots)))
        self._snapshots: collections.OrderedDict[bytes, int] = collections.OrderedDict()  # the oldest use first
        self._states: dict[CachedSequence, _State] = {}
        self._drafting: set[CachedSequence] = set()  # that have been promised a backup in the next step

    def slot(self, sequence: CachedSequence) -> int:
        return self._states[sequence].slot

    def _duplicate(self, slot: int) -> int:
        copy = self._free.pop()
        self.copies.append((slot, copy))
        return copy

    def longest_hit(self, sequence: CachedSequence, most: int, *, in_store: bool = False) -> int:
        hashes = sequence.page_hashes(most)
        stored = self.offloaded if in_store and self.offloaded else self._snapshots
        ends = range(most, 0, -1)
        return next((pages for pages in ends if hashes[pages - 1] in self._snapshots or hashes[pages - 1] in stored), 0)

    def _make_room_for_snapshot(self) -> None:
        if len(self._snapshots) == self._most_snapshots:
            self._free.append(self._snapshots.popitem(last=False)[1])

    def _copy_now(self) -> None:
        """Comes before a slot is read or written outside a step."""
        assert self.offloaded
        self.offloaded.copy(self.copies)
        self.copies.clear()

    def export(self, sequence: CachedSequence, hit: int) -> dict[bytes, bytearray]:
        assert self.offloaded
        self._copy_now()
        prefix = _prefix(sequence, hit * PAGE_SIZE)
        return self.offloaded.exported(prefix, self._snapshots[prefix])

    def restore(self, sequence: CachedSequence, hit: int) -> bool:
        assert self.offloaded
        if (prefix := _prefix(sequence, hit * PAGE_SIZE)) in self._snapshots:
            return True
        self._copy_now()
        self._make_room_for_snapshot()
        if is_loaded := self.offloaded.load(prefix, self._free[-1]):
            self._snapshots[prefix] = self._free.pop()
        return is_loaded

    def start(self, sequence: CachedSequence, hit: int, common: int) -> None:
        if hit:
            prefix = _prefix(sequence, hit * PAGE_SIZE)
            self._snapshots.move_to_end(prefix)
            slot = self._duplicate(self._snapshots[prefix])
        else:
            slot = self._free.pop()
        ends = common, (len(sequence.tokens) - 1) // PAGE_SIZE
        self._states[sequence] = _State(slot=slot, pauses={pages * PAGE_SIZE for pages in ends if pages > hit})

    def chunk_end(self, sequence: CachedSequence, stop: int) -> int:
        """Returns where a step that could go to position `stop` must pause."""
        return min([stop, *(pause for pause in self._states[sequence].pauses if pause > sequence.computed)])

    def schedule(self, sequence: CachedSequence, stop: int) -> None:
        if stop in self._states[sequence].pauses:
            self.awaited.add(_prefix(sequence, stop))

    def reserve_lookahead(self, sequence: CachedSequence, count: int) -> int:
        """Draft tokens need a backup, which may use any working slot that no running sequence has."""
        if not count or len(self._states) + len(self._drafting) >= self._working_slots:
            return 0
        self._drafting.add(sequence)
        return count

    def back_up(self, sequence: CachedSequence) -> None:
        state = self._states[sequence]
        state.backup = self._duplicate(state.slot)

    def settle_drafts(self, sequence: CachedSequence, rejected: bool) -> None:
        """Ends a step's drafts. State that has seen a rejected token gives way to its backup."""
        state = self._states[sequence]
        assert state.backup is not None
        if rejected:
            state.slot, state.backup = state.backup, state.slot
        self._free.append(state.backup)
        state.backup = None

    def commit(self, sequence: CachedSequence) -> None:
        state = self._states[sequence]
        self._drafting.discard(sequence)
        if sequence.computed not in state.pauses:
            return
        prefix = _prefix(sequence, sequence.computed)
        self.awaited.discard(prefix)
        if prefix not in self._snapshots:
            self._make_room_for_snapshot()
            self._snapshots[prefix] = self._duplicate(state.slot)
        if self.offloaded:
            self.offloaded.save(prefix, state.slot)

    def free(self, sequence: CachedSequence) -> None:
        state = self._states.pop(sequence)
        self._drafting.discard(sequence)
        self._free += [slot for slot in (state.slot, state.backup) if slot is not None]

    def reset(self) -> None:
        self._free += self._snapshots.values()
        self._snapshots.clear()
        self.copies.clear()
        self.awaited.clear()


def _prefix(sequence: CachedSequence, length: int) -> bytes:
    return sequence.page_hashes(length // PAGE_SIZE)[length // PAGE_SIZE - 1]
