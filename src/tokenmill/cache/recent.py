"""The pages in which a mixed-precision cache keeps each running sequence's last tokens."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .kv import PAGE_SIZE
from .pool import PagePool

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Window:
    first: int  # the position at the start of the first page
    stop: int
    pages: list[int] = field(default_factory=list)


class RecentPages(Generic[Key]):
    """Sized for the fullest step, so the scheduler need not know of it. Tokens from a prefix hit are never here."""

    def __init__(self, length: int, step_tokens: int, max_sequences: int) -> None:
        self._length = length
        self.most_each = (length + step_tokens) // PAGE_SIZE + 3
        self.pool = PagePool(max_sequences * (length // PAGE_SIZE + 3) + step_tokens // PAGE_SIZE + 1)
        self._windows: dict[Key, Window] = {}

    def keep_only(self, computed: Callable[[Key], int | None]) -> None:
        """Drops the pages that their sequences no longer need. `computed` is None for one that has stopped running."""
        for sequence, window in list(self._windows.items()):
            start = computed(sequence)
            if start is not None and window.first <= start <= window.stop:
                aged = max(start - self._length - window.first, 0) // PAGE_SIZE
                self.pool.give_back(window.pages[:aged])
                window.first, window.pages = window.first + aged * PAGE_SIZE, window.pages[aged:]
            else:
                self.pool.give_back(self._windows.pop(sequence).pages)

    def extend(self, sequence: Key, start: int, stop: int) -> Window:
        window = self._windows.setdefault(sequence, Window(start, start))
        window.stop = stop
        while window.first + len(window.pages) * PAGE_SIZE < stop:
            window.pages.append(self.pool.take())
        return window
