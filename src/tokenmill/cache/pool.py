"""Hands out page numbers. A number stands for the same page in every layer."""

from collections.abc import Iterable


class PagePool:
    """Pages that have been used go out first, so resident memory follows the peak of use and not the capacity."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._returned: list[int] = []
        self._untouched = 0  # the first page that has never been out

    @property
    def free(self) -> int:
        return len(self._returned) + self.capacity - self._untouched

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        if self._untouched == self.capacity:
            raise RuntimeError("the cache has no free page")
        self._untouched += 1
        return self._untouched - 1

    def give_back(self, pages: Iterable[int]) -> None:
        self._returned += sorted(pages, reverse=True)
