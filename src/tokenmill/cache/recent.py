"""The pages in which a mixed-precision cache keeps each running sequence's last tokens as floats."""

from .batch import RecentPages
from .group import CachedSequence, CacheGroup
from .pool import PagePool
from .spec import PAGE_SIZE, pages_for


def most_recent_pages(length: int, step_tokens: int, sequences: int) -> int:
    """Returns the most pages that so many sequences hold together, if each keeps its last `length` tokens."""
    return sequences * (length // PAGE_SIZE + 3) + pages_for(step_tokens)


class RecentTokensGroup(CacheGroup):
    """Its pool is large enough for the fullest step. Nothing is shared, so tokens from a prefix hit are never here."""

    def __init__(self, pool: PagePool, length: int) -> None:
        self._pool = pool
        self._length = length
        self._firsts: dict[CachedSequence, int] = {}
        self._pages: dict[CachedSequence, list[int]] = {}

    def recent_pages(self, sequence: CachedSequence) -> RecentPages:
        return RecentPages(first=self._firsts[sequence], pages=self._pages[sequence])

    def start(self, sequence: CachedSequence, hit: int, common: int) -> None:
        self._firsts[sequence] = hit * PAGE_SIZE
        self._pages[sequence] = []

    def schedule(self, sequence: CachedSequence, stop: int) -> None:
        pages = self._pages[sequence]
        pages += [self._pool.allocate() for _ in range(pages_for(stop - self._firsts[sequence]) - len(pages))]

    def reserve_lookahead(self, sequence: CachedSequence, count: int) -> int:
        """Draft tokens stay within a page, so that they meet the cache as they would one by one."""
        return min(count, -len(sequence.tokens) % PAGE_SIZE)

    def commit(self, sequence: CachedSequence) -> None:
        pages = self._pages[sequence]
        aged = max(sequence.computed - self._length - self._firsts[sequence], 0) // PAGE_SIZE
        self._pool.free(pages[:aged])
        del pages[:aged]
        self._firsts[sequence] += aged * PAGE_SIZE

    def free(self, sequence: CachedSequence) -> None:
        del self._firsts[sequence]
        self._pool.free(self._pages.pop(sequence))
