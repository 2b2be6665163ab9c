"""Prompt lookup for n-gram speculation: finds where the end of a text has occurred before, in bounded time."""

import bisect
import itertools
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

_CANDIDATES = 24  # of the latest places with the same ending
LONGEST_MATCH = 64
_MULTIPLIER = 0x9E3779B1
_WORD = 1 << 32
# An edit breaks off a quotation, puts a few tokens in the place of a few others, and then goes on with it.
_LEAST_QUOTATION = 8  # tokens
_MOST_INSERTED = 12
_MOST_DELETED = 4
_RESUMED = 5  # tokens that a match counts for in addition, if it resumes a quotation


def _sorted_places(text: "array[int]", size: int) -> "array[int]":
    """Returns each position that follows `size` tokens, with their hash as its upper 32 bits, in ascending order."""
    tokens = np.array(text, np.uint32)
    count = max(len(text) - size, 0)
    hashes = np.zeros(count, np.uint32)
    for offset in range(size):
        hashes = hashes * np.uint32(_MULTIPLIER) + tokens[offset : offset + count]
    places = hashes.astype(np.uint64) << np.uint64(32) | np.arange(size, size + count, dtype=np.uint64)
    return array("Q", np.sort(places).tobytes())


class Lookup:
    """Indexes positions by the hash of the `size` tokens before them.

    Those of the initial text are sorted at once, which takes no Python for each token. Those that come later form
    hash chains, latest first, as in an LZ77 compressor.
    """

    def __init__(self, size: int, text: Sequence[int]) -> None:
        self._size = size
        self._text = array("i", text)
        self._initial_length = len(text)
        self._initial = _sorted_places(self._text, size)
        self._latest: dict[int, int] = {}
        self._previous = array("i")  # for each later position, the one before it on its chain, or 0
        self._ending = self._hash_of_ending()
        self._distance = 0  # back to the source of the last match
        self._matched = 0  # and how long that has become
        self._broken_at = 0  # the source's position at which the last quotation broke off
        self._resumable_until = 0  # the length of the text up to which that may go on

    def _hash_of_ending(self) -> int:
        value = 0
        for token in self._text[-self._size :]:
            value = (value * _MULTIPLIER + token) % _WORD
        return value

    def _follow_match(self, token: int) -> None:
        if token == self._text[-self._distance]:
            self._matched += 1
            return
        if self._matched >= _LEAST_QUOTATION:
            self._broken_at = len(self._text) - self._distance
            self._resumable_until = len(self._text) + _MOST_INSERTED
        self._matched = 0

    def catch_up(self, text: Sequence[int]) -> bool:
        """Takes in what the text has grown by. Returns False if `continuation` would surely find nothing."""
        for token in text[len(self._text) :]:
            if self._matched:
                self._follow_match(token)
            self._previous.append(self._latest.get(self._ending, 0))
            self._latest[self._ending] = len(self._text)
            self._text.append(token)
            self._ending = self._hash_of_ending()
        if self._ending in self._latest or len(self._text) <= self._resumable_until:
            return True
        index = bisect.bisect_left(self._initial, self._ending * _WORD)
        return index < len(self._initial) and self._initial[index] // _WORD == self._ending

    def continuation(self, tail: Sequence[int], count: int) -> tuple[int, Sequence[int]]:
        """Returns the length of the longest match of the text with `tail` added, and up to `count` tokens after it.

        A match that takes up a quotation where that has just broken off counts as longer than it is.
        """
        text = self._text
        known = len(self._text)
        text.extend(tail)
        end = len(text)
        best = self._size - 1
        source = 0
        resuming = self._resuming_places()
        for place in itertools.chain(resuming, self._candidates()):
            length = 0
            most = min(place, LONGEST_MATCH)
            while length < most and text[place - 1 - length] == text[end - 1 - length]:
                length += 1
            if length and place - length in range(resuming.start - 1, resuming.stop - 1):
                length = min(length + _RESUMED, LONGEST_MATCH)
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
        self._matched = 0 if tail else best
        return best, (following * -(-count // len(following)))[:count]  # a match that reaches the end is a loop

    def _resuming_places(self) -> range:
        """Returns the positions that may follow the first token of a quotation that has been taken up again."""
        if len(self._text) > self._resumable_until:
            return range(0)
        return range(self._broken_at + 1, min(self._broken_at + 2 + _MOST_DELETED, len(self._text)))

    def _candidates(self) -> Iterator[int]:
        """Yields positions to try. The last match's source is first, so a long quotation stays on it."""
        if 0 < self._distance < len(self._text):
            yield len(self._text) - self._distance
        ending = self._hash_of_ending()
        left = _CANDIDATES
        place = self._latest.get(ending, 0)
        while place and left:
            yield place
            place = self._previous[place - self._initial_length]
            left -= 1
        stop = bisect.bisect_left(self._initial, (ending + 1) * _WORD)
        for entry in reversed(self._initial[max(stop - left, 0) : stop]):
            if entry // _WORD != ending:
                return
            yield entry % _WORD
