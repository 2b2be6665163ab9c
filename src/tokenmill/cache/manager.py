"""The KV cache manager: it matches prefixes, allocates, commits and frees, over all groups of layers at once."""

import enum
from collections.abc import Sequence

from .batch import BatchEntry
from .blocks import blocks_of
from .config import KVCacheConfig
from .group import CachedSequence, CacheGroup
from .offload import BlockStore, OffloadedGroup
from .paged import FullAttentionGroup, SlidingWindowGroup
from .pool import PagePool
from .recent import RecentTokensGroup
from .recurrent import RecurrentGroup
from .spec import PAGE_SIZE, LayerCache


class Admission(enum.Enum):
    STARTED = enum.auto()
    NO_PAGES = enum.auto()
    LATER = enum.auto()  # the next step takes a snapshot that the sequence can start from


class KVCacheManager:
    """A sequence is known to it from `admit` until `free`."""

    def __init__(self, config: KVCacheConfig) -> None:
        self.config = config
        has_full = any(group.visibility.reach is None for group in config.groups)
        self.paged: list[FullAttentionGroup] = []
        for visibility, pages, idle_pages in config.groups:
            pool = PagePool(pages, idle_pages)
            if visibility.reach is None:
                self.paged.append(FullAttentionGroup(pool))
            else:
                self.paged.append(SlidingWindowGroup(pool, visibility, config.step_tokens, keeps_all=not has_full))
        recent = config.precision.recent
        self._recent = RecentTokensGroup(PagePool(config.recent_pages), recent) if recent else None
        self._recurrent = RecurrentGroup(config.working_slots, config.snapshots) if config.working_slots else None
        self._groups: list[CacheGroup] = [*self.paged, *filter(None, (self._recent, self._recurrent))]

    @property
    def pages_total(self) -> int:
        return sum(group.pool.capacity for group in self.paged)

    @property
    def pages_used(self) -> int:
        return self.pages_total - sum(group.pool.num_free for group in self.paged)

    def _match_prefix(self, sequence: CachedSequence, *, in_store: bool = False) -> tuple[int, int]:
        """Returns the pages from which all groups can go on, and those that the first group alone has."""
        common = hit = self._groups[0].longest_hit(sequence, sequence.reusable() // PAGE_SIZE, in_store=in_store)
        settled = len(self._groups) == 1
        while not settled:  # one group's shorter prefix may be one that another does not have
            before = hit
            for group in self._groups:
                hit = group.longest_hit(sequence, hit, in_store=in_store)
            settled = hit == before
        return hit, common

    def offload(self, store: BlockStore, caches: Sequence[LayerCache]) -> None:
        """Puts a store beneath memory. `caches` are the layers of all networks that use these pages."""
        groups = *self.paged, self._recurrent
        for number, (group, blocks) in enumerate(zip(groups, blocks_of(caches, len(self.paged)), strict=True)):
            if group:
                group.offloaded = OffloadedGroup(store, number, blocks)

    def restore(self, sequence: CachedSequence) -> None:
        """Brings the sequence's longest prefix from the store into memory, if it has room to start from there."""
        if not self.paged[0].offloaded or sequence.restored:
            return
        in_memory, _ = self._match_prefix(sequence)
        if not self.paged[0].can_start(sequence, in_memory):
            return
        sequence.restored = True
        if (hit := self._match_prefix(sequence, in_store=True)[0]) > in_memory:
            for group in self._groups:
                if not group.restore(sequence, hit):
                    return

    def export(self, sequence: CachedSequence) -> dict[bytes, bytearray]:
        """Returns copies of all that another rank needs to go on from the sequence's longest cached prefix."""
        hit, _ = self._match_prefix(sequence)
        return {key: block for group in self._groups if hit for key, block in group.export(sequence, hit).items()}

    def cached_tokens(self, sequence: CachedSequence) -> int:
        """Returns how many tokens the sequence would find in the cache if it started now."""
        return self._match_prefix(sequence)[0] * PAGE_SIZE

    def admit(self, sequence: CachedSequence) -> Admission:
        """Starts the sequence from its longest cached prefix, and sets its `computed`, if there is room for it."""
        hit, common = self._match_prefix(sequence)
        if self._recurrent and common and sequence.known_hashes[common - 1] in self._recurrent.awaited:
            return Admission.LATER
        if not all(group.can_start(sequence, hit) for group in self._groups):
            return Admission.NO_PAGES
        for group in self._groups:
            group.start(sequence, hit, common)
        sequence.computed = hit * PAGE_SIZE
        self.allocate(sequence)
        return Admission.STARTED

    def allocate(self, sequence: CachedSequence) -> bool:
        """Finds pages for the sequence's next step, and returns whether there are enough."""
        return all(group.allocate(sequence) for group in self.paged)

    def schedule(self, sequence: CachedSequence, stop: int) -> int:
        """Puts the sequence into the next step, up to position `stop` at most. Returns where that step ends for it."""
        if self._recurrent:
            stop = self._recurrent.chunk_end(sequence, stop)
        for group in self._groups:
            group.schedule(sequence, stop)
        return stop

    def reserve_lookahead(self, sequence: CachedSequence, count: int) -> int:
        """Finds room for up to `count` draft tokens, in pages that are free. Returns for how many."""
        for group in reversed(self._groups):
            count = group.reserve_lookahead(sequence, count)
        return count

    def add_drafts(self, sequence: CachedSequence) -> None:
        """Notes that the next step also computes draft tokens for the sequence, which may turn out to be wrong."""
        if self._recurrent:
            self._recurrent.back_up(sequence)

    def settle_drafts(self, sequence: CachedSequence, rejected: bool) -> bool:
        """Ends what `add_drafts` began. Returns whether recurrent state is back where it was before the step."""
        if self._recurrent:
            self._recurrent.settle_drafts(sequence, rejected)
        return rejected and self._recurrent is not None

    def commit(self, sequence: CachedSequence, computed: int) -> None:
        """Notes that a step has left the sequence's first `computed` tokens in the cache."""
        sequence.computed = computed
        for group in self._groups:
            group.commit(sequence)

    def free(self, sequence: CachedSequence) -> None:
        for group in self._groups:
            group.free(sequence)
        sequence.computed = 0
        sequence.restored = False

    def reset(self) -> None:
        """Forgets every prefix. After a step that did not end, the pages that it was to fill hold nothing."""
        for group in self._groups:
            group.reset()

    def batch_entry(self, sequence: CachedSequence, start: int, token_ids: Sequence[int]) -> BatchEntry:
        """Returns where these tokens of a running sequence go, from position `start` on."""
        return BatchEntry(
            token_ids=token_ids,
            start=start,
            page_tables=[group.page_table(sequence) for group in self.paged],
            recent=self._recent.recent_pages(sequence) if self._recent else None,
            state_slot=self._recurrent.slot(sequence) if self._recurrent else 0,
            token_types=sequence.token_types[start : start + len(token_ids)],
            adapter=sequence.adapter,
            offset=sequence.images.offset(start) if sequence.images else 0,
        )

    def take_state_copies(self) -> list[tuple[int, int]]:
        """Returns the copies (source, target) between slots of recurrent state that must come before the next step."""
        if not self._recurrent:
            return []
        copies = [(source, target) for source, target in self._recurrent.copies if source != target]
        self._recurrent.copies.clear()
        return copies
