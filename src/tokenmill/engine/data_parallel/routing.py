"""Chooses the replica for a prompt: the one that holds its prefix, unless that one is too busy."""

import collections
import itertools
from collections.abc import Sequence

from ...cache import PAGE_SIZE

_SEQUENCE_TOKENS = 128  # an unfinished sequence weighs as much as so many prompt tokens that are still to be computed


class Load:
    """What rank 0 knows of a replica. It takes the pages of the latest prompts that it sent there to be cached."""

    def __init__(self, rank: int, pages: int) -> None:
        self.rank = rank
        self.sequences = 0
        self.prompt_tokens = 0
        self._pages = pages
        self._prefixes: collections.OrderedDict[bytes, None] = collections.OrderedDict()  # the oldest use first

    def uncached(self, hashes: Sequence[bytes], length: int) -> int:
        """Returns the tokens that it would have to compute, of a prompt of this `length` and these pages."""
        return length - PAGE_SIZE * sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, hashes))

    def remember(self, hashes: Sequence[bytes]) -> None:
        for prefix in reversed(hashes):
            self._prefixes[prefix] = None
            self._prefixes.move_to_end(prefix)
        while len(self._prefixes) > self._pages:
            self._prefixes.popitem(last=False)


def choose(replicas: Sequence[Load], hashes: Sequence[bytes], length: int) -> Load:
    """Returns the replica that has the least to do before and with this prompt."""
    return min(
        replicas, key=lambda one: one.uncached(hashes, length) + one.prompt_tokens + _SEQUENCE_TOKENS * one.sequences
    )
