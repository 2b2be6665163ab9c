"""The pages in which a mixed-precision cache keeps each running sequence's last tokens."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from .kv import PAGE_SIZE
from .pool import PagePool


@dataclass
class Window:
    first: int  # the position at the start of the first page
    stop: int
    pages: list[int] = field(default_factory=list)


class RecentPages:
    """Sized for the fullest step, so the scheduler need not know of it. Tokens from a prefix hit are never here."""

    def __init__(self, length: int, step_tokens: int, max_sequences: int) -> None:
        self._length = length
        self.most_each = (length + step_tokens) // PAGE_SIZE + 3
        self.pool = PagePool(max_sequences * (length // PAGE_SIZE + 3) + step_tokens // PAGE_SIZE + 1)
        self._windows: dict[Hashable, Window] = {}

    def keep_only(self, starts: Collection[tuple[Hashable, int]]) -> None:
        """Takes the (sequence, first position) of a step's spans. Drops what they do not continue or no longer need."""
        earlier, self._windows = self._windows, {}
        for sequence, start in starts:
            if sequence in earlier and earlier[sequence].first <= start <= earlier[sequence].stop:
                window = self._windows[sequence] = earlier.pop(sequence)
                aged = max(start - self._length - window.first, 0) // PAGE_SIZE
                self.pool.give_back(window.pages[:aged])
                window.first, window.pages = window.first + aged * PAGE_SIZE, window.pages[aged:]
        for window in earlier.values():
            self.pool.give_back(window.pages)

    def extend(self, sequence: Hashable, start: int, stop: int) -> Window:
        window = self._windows.setdefault(sequence, Window(start, start))
        window.stop = stop
        while window.first + len(window.pages) * PAGE_SIZE < stop:
            window.pages.append(self.pool.take())
        return window
