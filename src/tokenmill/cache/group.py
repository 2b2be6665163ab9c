"""A sequence as the cache sees it, and what the manager asks of each group of layers."""

import abc
import hashlib
import itertools
from array import array
from collections.abc import Hashable, Iterable, Sequence

from .images import SequenceImages
from .offload import OffloadedGroup
from .spec import PAGE_SIZE

_salts = itertools.count(1)


def unique_salt() -> int:
    """Returns a cache salt that nothing else has."""
    return next(_salts)


class CachedSequence:
    """A list of tokens, of which the first `computed` are in the cache."""

    adapter = 0  # as in `BatchEntry`
    token_types: Sequence[int] = ()  # of the prompt, unless all are 0
    images: SequenceImages | None = None

    def __init__(self, tokens: Iterable[int], cache_salt: Hashable = 0) -> None:
        """Only sequences with the same `cache_salt`, which its `repr` must identify, share anything."""
        self.tokens = array("i", tokens)
        self.prompt_length = len(self.tokens)
        self.computed = 0
        self.cache_salt = cache_salt
        self.known_hashes: list[bytes] = []
        self.restored = False  # whether the store has been asked for its prefix, since it last ran

    def has_prompt_of(self, other: "CachedSequence") -> bool:
        """Whether both have the same pages. Two images have equal token ids."""
        return (self.tokens, self.cache_salt, self.images) == (other.tokens, other.cache_salt, other.images)

    def reusable(self) -> int:
        """Returns how many tokens may come from the cache. The last must be computed, for its logits."""
        return len(self.tokens) - 1

    def page_hashes(self, pages: int) -> list[bytes]:
        """Returns the prefix-cache keys of at least the first `pages` full pages.

        Each is the SHA-256 of the one before it and of its page's tokens and images, and the first follows the salt. So
        a page is found even when those before it are gone, as they are behind a sliding window.
        """
        hashes = self.known_hashes
        for index in range(len(hashes), pages):
            parent = hashes[-1] if hashes else hashlib.sha256(repr(self.cache_salt).encode()).digest()
            start, stop = index * PAGE_SIZE, (index + 1) * PAGE_SIZE
            content = self.tokens[start:stop].tobytes()
            if self.images and (spans := self.images.touching(start, stop)):
                content += repr(spans).encode()
            hashes.append(hashlib.sha256(parent + content).digest())
        return hashes


class CacheGroup(abc.ABC):
    """The bookkeeping for layers that keep the same kind of thing. It moves no data.

    Lengths of prefixes are in pages. What a kind of group has nothing to say about does nothing here.
    """

    offloaded: OffloadedGroup | None = None

    def longest_hit(self, sequence: CachedSequence, most: int, *, in_store: bool = False) -> int:
        """Returns the longest prefix, up to `most`, from which these layers can go on. It may also look `in_store`."""
        return most

    def restore(self, sequence: CachedSequence, hit: int) -> bool:
        """Brings what `hit` needs into memory, where nobody holds it yet. Returns whether all of it is there."""
        return True

    def export(self, sequence: CachedSequence, hit: int) -> dict[bytes, bytearray]:
        """Returns copies of what `hit` needs, which is in memory, for another rank's store."""
        return {}

    def can_start(self, sequence: CachedSequence, hit: int) -> bool:
        return True

    @abc.abstractmethod
    def start(self, sequence: CachedSequence, hit: int, common: int) -> None:
        """Takes what is cached of `hit`. The sequence has a prefix of `common` with earlier ones, cached or not."""

    @abc.abstractmethod
    def schedule(self, sequence: CachedSequence, stop: int) -> None:
        """Notes that the next step computes the sequence up to `stop`."""

    def reserve_lookahead(self, sequence: CachedSequence, count: int) -> int:
        """Finds room for up to `count` draft tokens, without taking it from others. Returns for how many."""
        return count

    @abc.abstractmethod
    def commit(self, sequence: CachedSequence) -> None:
        """Catches up with `sequence.computed`, after a step."""

    @abc.abstractmethod
    def free(self, sequence: CachedSequence) -> None: ...

    def reset(self) -> None:  # noqa: B027
        """Forgets every prefix."""
