"""Finds stop strings in text as it arrives."""

import bisect
from collections.abc import Iterable


class StopSearch:
    """Each character is tried once as the end of a stop string, and ruled out once as the start of one."""

    def __init__(self, stops: Iterable[str], tail: str = "") -> None:
        self.stops = tuple(sorted(stops))
        self.tail = tail  # the end of the text, from where a stop string starts or may start
        self.found = False

    @property
    def match(self) -> str:
        """The stop string that has been `found`."""
        return min(filter(self.tail.startswith, self.stops), key=len)

    def add(self, new: str, may_stop: bool) -> None:
        """Searches further text. Unless it `may_stop`, a stop string that ends in `new` is only text."""
        text = self.tail + new
        ends = range(len(self.tail) + 1, len(text) + 1) if may_stop else ()
        starts = [
            end - len(stop)
            for end in ends
            if text.endswith(self.stops, 0, end)
            for stop in self.stops
            if text.endswith(stop, 0, end)
        ]
        self.found = bool(starts)
        if starts:
            self.tail = text[min(starts) :]
            return
        while text and not self._may_grow(text):
            text = text[1:]
        self.tail = text

    def _may_grow(self, text: str) -> bool:
        """Returns whether a stop string starts with `text`. In sorted order, such strings come directly after it."""
        index = bisect.bisect_right(self.stops, text)
        return index < len(self.stops) and self.stops[index].startswith(text)
