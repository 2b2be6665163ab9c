"""Groups of layers that keep pages: with full attention, or with a sliding window or chunks."""

from array import array
from dataclasses import dataclass, field

from .group import CachedSequence, CacheGroup
from .pool import PagePool
from .spec import PAGE_SIZE, Visibility, pages_for

# A window is held from so many pages further back, so that a prefix that ends a little earlier is still a hit.
_SLACK_PAGES = 2
_KEPT_PROMPT_TOKENS = 512  # a later prompt that parts from this one within so many tokens of its end is a hit


def most_window_pages(reach: int, step_tokens: int) -> int:
    """Returns the most pages that one sequence holds in a group whose queries see `reach` keys."""
    return pages_for(reach) + pages_for(step_tokens) + _SLACK_PAGES + 2


@dataclass
class _Table:
    pages: "array[int]"  # by position. Those before `first` are no longer held, and read as 0
    first: int = 0
    indexed: int = 0  # the pages before this one have been offered to the index
    saved: int = 0  # and those before this one to the disk
    kept: list[range] = field(default_factory=list)  # pages that stay in the index when a window leaves them behind


class FullAttentionGroup(CacheGroup):
    """A sequence holds a page for each of its tokens, from the moment that it starts.

    A page is indexed as soon as it is scheduled to be filled: a step writes all its keys before it reads any, so the
    sequences that follow in the same step can share it. That is how the samples of one prompt come to compute it once.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self._tables: dict[CachedSequence, _Table] = {}

    def page_table(self, sequence: CachedSequence) -> "array[int]":
        return self._tables[sequence].pages

    def _first_page(self, hit: int) -> int:
        """Returns the first page that is needed to go on from a prefix of `hit` pages."""
        return 0

    def _horizon(self, sequence: CachedSequence, computed: int) -> int:
        """Returns up to which page a sequence that has so many tokens computed holds them."""
        return pages_for(len(sequence.tokens))

    def longest_hit(self, sequence: CachedSequence, most: int, *, in_store: bool = False) -> int:
        hashes = sequence.page_hashes(most)
        return next((index for index in range(most) if not self._has(hashes[index], in_store)), most)

    def _has(self, prefix: bytes, in_store: bool) -> bool:
        return prefix in self.pool or (in_store and self.offloaded is not None and prefix in self.offloaded)

    def restore(self, sequence: CachedSequence, hit: int) -> bool:
        """It holds each page until it has them all, or a later one could take an earlier one's room."""
        assert self.offloaded
        needed = sequence.page_hashes(hit)[self._first_page(hit) : hit]
        missing = [prefix for prefix in needed if prefix not in self.pool]
        held = [self.pool.share(prefix) for prefix in needed if prefix in self.pool]
        try:
            if len(missing) + self._horizon(sequence, hit * PAGE_SIZE) - hit > self.pool.num_free:
                return False
            for prefix in missing:
                held.append(self.pool.allocate())
                if not self.offloaded.load(prefix, held[-1]):
                    return False
                self.pool.insert(prefix, held[-1])
            return True
        finally:
            self.pool.free(held)

    def export(self, sequence: CachedSequence, hit: int) -> dict[bytes, bytearray]:
        assert self.offloaded
        blocks: dict[bytes, bytearray] = {}
        for prefix in sequence.page_hashes(hit)[self._first_page(hit) : hit]:
            blocks |= self.offloaded.exported(prefix, self.pool.page_of(prefix))
        return blocks

    def _is_worth_saving(self, sequence: CachedSequence, index: int) -> bool:
        return True

    def can_start(self, sequence: CachedSequence, hit: int) -> bool:
        revived = self.pool.count_idle(sequence.page_hashes(hit)[self._first_page(hit) : hit])
        return revived + self._horizon(sequence, hit * PAGE_SIZE) - hit <= self.pool.num_free

    def start(self, sequence: CachedSequence, hit: int, common: int) -> None:
        first = self._first_page(hit)
        shared = map(self.pool.share, sequence.page_hashes(hit)[first:hit])
        self._tables[sequence] = _Table(pages=array("i", [0] * first + [*shared]), first=first, indexed=hit)

    def allocate(self, sequence: CachedSequence) -> bool:
        """Finds pages for the sequence's next step, and returns whether there are enough."""
        pages = self._tables[sequence].pages
        short = self._horizon(sequence, sequence.computed) - len(pages)
        if short > self.pool.num_free:
            return False
        for _ in range(short):
            pages.append(self.pool.allocate())
        return True

    def schedule(self, sequence: CachedSequence, stop: int) -> None:
        table = self._tables[sequence]
        for index in range(table.indexed, stop // PAGE_SIZE):
            self.pool.insert(sequence.page_hashes(index + 1)[index], table.pages[index])
            table.indexed = index + 1

    def reserve_lookahead(self, sequence: CachedSequence, count: int) -> int:
        pages = self._tables[sequence].pages
        length = len(sequence.tokens)
        for _ in range(min(pages_for(length + count) - len(pages), self.pool.num_free)):
            pages.append(self.pool.allocate())
        return min(count, len(pages) * PAGE_SIZE - length)

    def commit(self, sequence: CachedSequence) -> None:
        self.schedule(sequence, sequence.computed)  # with the draft tokens that were accepted
        table = self._tables[sequence]
        pages = table.pages
        if self.offloaded:
            for index in range(max(table.saved, table.first), sequence.computed // PAGE_SIZE):
                if self._is_worth_saving(sequence, index):
                    self.offloaded.save(sequence.known_hashes[index], pages[index])
                table.saved = index + 1
        needed = pages_for(len(sequence.tokens))
        if len(pages) > needed:
            self.pool.free(pages[needed:])
            del pages[needed:]

    def free(self, sequence: CachedSequence) -> None:
        table = self._tables.pop(sequence)
        self.pool.free(table.pages[table.first :])

    def reset(self) -> None:
        self.pool.reset()


class SlidingWindowGroup(FullAttentionGroup):
    """A sequence holds only the pages that its next queries can see, and those that its next step may fill.

    A page that it leaves behind stays in the prefix cache only if others are likely to go on from just after it: near
    the prompt's end, or where the prompt parts from earlier ones.
    """

    def __init__(self, pool: PagePool, visibility: Visibility, step_tokens: int, *, keeps_all: bool) -> None:
        """Only layers with full attention can tell where prompts part. Without any, a group `keeps_all` it can."""
        super().__init__(pool)
        self._visibility = visibility
        self._step_tokens = step_tokens
        self._keeps_all = keeps_all

    def _first_page(self, hit: int) -> int:
        return self._visibility.first_key(max(hit, 0) * PAGE_SIZE) // PAGE_SIZE

    def _horizon(self, sequence: CachedSequence, computed: int) -> int:
        return pages_for(min(len(sequence.tokens), computed + self._step_tokens))

    def longest_hit(self, sequence: CachedSequence, most: int, *, in_store: bool = False) -> int:
        hashes = sequence.page_hashes(most)
        hit = most
        for index in reversed(range(most)):
            if index < self._first_page(hit):
                break
            if not self._has(hashes[index], in_store):
                hit = index
        return hit

    def start(self, sequence: CachedSequence, hit: int, common: int) -> None:
        super().start(sequence, hit, common)
        end = sequence.prompt_length // PAGE_SIZE
        near_end = end - _KEPT_PROMPT_TOKENS // PAGE_SIZE
        self._tables[sequence].kept = [
            range(self._first_page(earliest), latest)
            for earliest, latest in ((hit, hit), (common, common), (near_end, end))
        ]

    def _is_kept(self, sequence: CachedSequence, index: int) -> bool:
        return self._keeps_all or any(index in kept for kept in self._tables[sequence].kept)

    def _is_worth_saving(self, sequence: CachedSequence, index: int) -> bool:
        """An output's pages are, since nobody knows yet where it will end."""
        return index >= sequence.prompt_length // PAGE_SIZE or self._is_kept(sequence, index)

    def commit(self, sequence: CachedSequence) -> None:
        super().commit(sequence)
        table = self._tables[sequence]
        for index in range(table.first, self._first_page(sequence.computed // PAGE_SIZE - _SLACK_PAGES)):
            self.pool.insert(sequence.known_hashes[index], table.pages[index])  # an equal page may have left since
            self.pool.free([table.pages[index]], keep=self._is_kept(sequence, index))
            table.pages[index] = 0
            table.first = index + 1
