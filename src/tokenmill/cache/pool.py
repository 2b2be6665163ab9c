"""Hands out page numbers, and finds the pages of a known prefix. A number is the same page in every layer."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_names = itertools.count(1)


def new_root() -> int:
    """Returns a cache salt that nothing else has. Sequences share pages only if they have the same salt."""
    return next(_names)


class Known(NamedTuple):
    page: int
    name: int  # of the prefix that ends with this page. It is never given again, even when the page is


class PagePool:
    """A full page is indexed by the name of the prefix before it and by its very tokens, so no collision can mislead.

    An indexed page that nobody holds stays *idle* until its room is needed. Up to `most_idle` stay while there are
    untouched pages, so resident memory follows the peak of use plus that many, and not the capacity.
    """

    def __init__(self, capacity: int, most_idle: int = 0) -> None:
        self.capacity = capacity
        self._most_idle = most_idle
        self._holders: dict[int, int] = {}
        self._returned: list[int] = []
        self._untouched = 0  # the first page that has never been out
        self._index: dict[tuple[Hashable, bytes], Known] = {}
        self._keys: dict[int, tuple[Hashable, bytes]] = {}  # of each indexed page
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # the least recently used first

    @property
    def free(self) -> int:
        return self.capacity - len(self._holders)

    def take(self) -> int:
        if self._returned:
            page = self._returned.pop()
        elif self._untouched < self.capacity and len(self._idle) <= self._most_idle:
            page = self._untouched
            self._untouched = self._untouched + 1
        elif self._idle:
            page, _ = self._idle.popitem(last=False)
            del self._index[self._keys.pop(page)]
        else:
            raise RuntimeError("the cache has no free page")
        self._holders[page] = 1
        return page

    def find(self, prefix: Hashable, tokens: bytes) -> Known | None:
        return self._index.get((prefix, tokens))

    def share(self, prefix: Hashable, tokens: bytes) -> Known | None:
        """Holds the page that has these tokens after this prefix, if there is one."""
        if known := self.find(prefix, tokens):
            self._idle.pop(known.page, None)
            self._holders[known.page] = self._holders.get(known.page, 0) + 1
        return known

    def publish(self, prefix: Hashable, tokens: bytes, page: int) -> int:
        """Returns the name of the longer prefix. If another page has it already, this one stays private."""
        key = prefix, tokens
        if key not in self._index:
            self._index[key] = Known(page, next(_names))
            self._keys[page] = key
        return self._index[key].name

    def give_back(self, pages: Sequence[int]) -> None:
        """The end of a prefix is forgotten before its start, without which it could not be found."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._returned.append(page)

    def forget(self) -> None:
        """Empties the index."""
        self._returned += self._idle
        for table in (self._index, self._keys, self._idle):
            table.clear()
