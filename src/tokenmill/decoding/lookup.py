"""Prompt lookup for n-gram speculation: finds where the end of a text has occurred before, in constant time."""

from array import array
from collections.abc import Iterator, Sequence

_CANDIDATES = 24  # of the latest places with the same ending
LONGEST_MATCH = 32


class Lookup:
    """Positions that follow the same `size` tokens form a hash chain, latest first, as in an LZ77 compressor."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._text = array("i")
        self._latest: dict[bytes, int] = {}
        self._previous = array("i")  # for each position, the one before it on its chain, or 0
        self._distance = 0  # back to the source of the last match

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            ending = self._text[-self._size :].tobytes()
            self._previous.append(self._latest.get(ending, 0))
            self._latest[ending] = len(self._text)
            self._text.append(token)

    def continuation(self, tail: Sequence[int], count: int) -> tuple[int, Sequence[int]]:
        """Returns the length of the longest match of the text with `tail` added, and up to `count` tokens after it."""
        text = self._text
        known = len(self._text)
        text.extend(tail)
        end = len(text)
        best = self._size - 1
        source = 0
        for place in self._candidates():
            length = 0
            most = min(place, LONGEST_MATCH)
            while length < most and text[place - 1 - length] == text[end - 1 - length]:
                length += 1
            if length > best:
                best = length
                source = place
            if best == LONGEST_MATCH:
                break
        following = text[source : source + count] if source else array("i")
        del text[known:]
        if not source:
            return 0, following
        self._distance = end - source
        return best, (following * -(-count // len(following)))[:count]  # a match that reaches the end is a loop

    def _candidates(self) -> Iterator[int]:
        """Yields positions to try. The last match's source is first, so a long quotation stays on it."""
        if self._distance:
            yield len(self._text) - self._distance
        place = self._latest.get(self._text[-self._size :].tobytes(), 0)
        for _ in range(_CANDIDATES):
            if not place:
                return
            yield place
            place = self._previous[place]
