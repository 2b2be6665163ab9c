"""Hands out the page numbers of one group of layers, and finds the page of a known prefix."""

import collections
from collections.abc import Sequence


class PagePool:
    """Counts references to pages. A full page is indexed by the hash of the prefix that ends with it.

    An indexed page that nobody holds stays *idle* until its room is needed. Up to `most_idle` stay while there are
    untouched pages, so resident memory follows the peak of use plus that many, and not the capacity.
    """

    def __init__(self, capacity: int, most_idle: int = 0) -> None:
        self.capacity = capacity
        self.touched = 0  # pages that have ever been out
        self._most_idle = most_idle
        self._ref_counts: dict[int, int] = {}
        self._returned: list[int] = []
        self._pages: dict[bytes, int] = {}  # by their hashes
        self._hashes: dict[int, bytes] = {}
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # the least recently used first

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._pages

    @property
    def num_free(self) -> int:
        return self.capacity - len(self._ref_counts)

    def allocate(self) -> int:
        if self._returned:
            page = self._returned.pop()
        elif self.touched < self.capacity and len(self._idle) <= self._most_idle:
            page = self.touched
            self.touched += 1
        elif self._idle:
            page, _ = self._idle.popitem(last=False)
            del self._pages[self._hashes.pop(page)]
        else:
            raise RuntimeError("the cache has no free page")
        self._ref_counts[page] = 1
        return page

    def count_idle(self, hashes: Sequence[bytes]) -> int:
        """Returns how many of these indexed pages count as free, and would no longer once they were shared."""
        return sum(self._pages[page_hash] in self._idle for page_hash in hashes)

    def page_of(self, page_hash: bytes) -> int:
        return self._pages[page_hash]

    def share(self, page_hash: bytes) -> int:
        """Takes a reference to an indexed page."""
        page = self._pages[page_hash]
        self._idle.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        return page

    def insert(self, page_hash: bytes, page: int) -> None:
        """Indexes a page. If another one has this hash already, it stays private."""
        if page_hash not in self._pages:
            self._pages[page_hash] = page
            self._hashes[page] = page_hash

    def free(self, pages: Sequence[int], *, keep: bool = True) -> None:
        """Drops a reference to each. Unless it is to `keep` them, those that nobody holds leave the index.

        The end of a prefix is evicted before its start, without which it is of no use.
        """
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._hashes and keep:
                self._idle[page] = None
                continue
            if page in self._hashes:
                del self._pages[self._hashes.pop(page)]
            self._returned.append(page)

    def reset(self) -> None:
        """Empties the index."""
        self._returned += self._idle
        for table in (self._pages, self._hashes, self._idle):
            table.clear()
