"""Sorts a model's layers into groups, and divides the free memory among their pages and the recurrent states."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .paged import most_window_pages
from .recent import most_recent_pages
from .spec import (
    PAGE_SIZE,
    CacheSpec,
    LayerCache,
    PagedCacheSpec,
    Precision,
    RecurrentCacheSpec,
    SharedCacheSpec,
    Visibility,
    pages_for,
)

_PAGE_SHARE = 2  # by default, pages take up to this fraction of the free memory
_IDLE_SHARE = 16  # and prefixes that nobody is using up to this one
_STATE_SHARE = 4  # recurrent states and their snapshots take up to this one
_LEAST_WINDOWS = 4  # for so many sequences, before a longer context takes the rest
_SNAPSHOTS_PER_SEQUENCE = 4
_MOST_PAGES = 2**31 // PAGE_SIZE  # slots are int32


class PagedGroup(NamedTuple):
    """Layers that see the same keys. They have the same page numbers, and one page table."""

    visibility: Visibility
    pages: int
    idle_pages: int = 0  # see `PagePool`


@dataclass(frozen=True, kw_only=True)
class KVCacheConfig:
    """The sizes of a cache, which the manager and the workers of all ranks agree on."""

    precision: Precision
    groups: tuple[PagedGroup, ...]  # that with full attention first
    context: int  # the most tokens in a sequence
    step_tokens: int
    max_sequences: int
    working_slots: int = 0  # of recurrent state
    snapshots: int = 0

    @property
    def recent_pages(self) -> int:
        return most_recent_pages(self.precision.recent, self.step_tokens, self.max_sequences)

    @property
    def recent_pages_each(self) -> int:
        return most_recent_pages(self.precision.recent, self.step_tokens, 1)

    def allocate(self, specs: Sequence[CacheSpec], device: torch.device, journal_rows: int = 0) -> list[LayerCache]:
        """Returns the tensors of each layer of a network. A step with drafts has at most `journal_rows` tokens."""
        caches: list[LayerCache] = []
        for spec in specs:
            if isinstance(spec, PagedCacheSpec):
                group = [group.visibility for group in self.groups].index(spec.visibility)
                caches.append(spec.allocate(self.groups[group].pages, self.precision, self.recent_pages, device, group))
            elif isinstance(spec, RecurrentCacheSpec):
                caches.append(spec.allocate(self.working_slots + self.snapshots, device, journal_rows))
            else:
                caches.append(caches[spec.layer] if isinstance(spec, SharedCacheSpec) else None)
        return caches


def plan_cache(
    *,
    bytes_per_token: Mapping[Visibility, int],
    bytes_per_slot: int,
    free_bytes: int,
    precision: Precision,
    context: int,
    cache_tokens: int | None,
    step_tokens: int,
    max_sequences: int,
    prefix_cache: bool,
    speculates: bool,
) -> KVCacheConfig:
    """Sizes the cache for layers that take so many bytes, summed over each group and over the recurrent ones."""
    bytes_per_token = dict(sorted(bytes_per_token.items(), key=lambda item: item[0].reach or 0)) or {Visibility(): 1}

    needs = {one: most_window_pages(one.reach, step_tokens) for one in bytes_per_token if one.reach}
    if cache_tokens is None:
        idle_pages = free_bytes // _IDLE_SHARE // (PAGE_SIZE * sum(bytes_per_token.values())) * prefix_cache
    else:
        idle_pages = pages_for(cache_tokens) * prefix_cache

    def capacities(full: int, windowed: int) -> dict[Visibility, int]:
        """A window has no use for more than all sequences can hold at once, and the prefixes that may stay."""
        limited = {one: min(windowed, max_sequences * need + idle_pages) for one, need in needs.items()}
        return {one: limited.get(one, full) for one in bytes_per_token}

    def most(budget: int, shape: Callable[[int], dict[Visibility, int]]) -> int:
        """Returns the largest number of pages whose `shape` fits the budget."""

        def cost(pages: int) -> int:
            return PAGE_SIZE * sum(bytes_per_token[one] * count for one, count in shape(pages).items())

        return bisect.bisect_right(range(1, _MOST_PAGES + 1), budget, key=cost)

    budget = free_bytes // _PAGE_SHARE if cache_tokens is None else free_bytes
    fitting = most(budget, lambda pages: capacities(pages, pages))
    if cache_tokens is not None:
        full = windowed = pages_for(cache_tokens)
        if full > fitting:
            raise ValueError(f"cache_tokens is {cache_tokens}, but the free memory holds only {fitting * PAGE_SIZE}")
    else:
        full = windowed = max(min(fitting, max_sequences * pages_for(context) + idle_pages), 1)
        if needs and max(needs.values()) <= windowed < pages_for(context):  # the windows give way to a longer context
            least = min(windowed, _LEAST_WINDOWS * max(needs.values()))
            full = min(most(budget, lambda pages: capacities(pages, least)), pages_for(context))
            windowed = most(budget, lambda pages: capacities(full, pages))
    groups = tuple(PagedGroup(one, pages, idle_pages) for one, pages in capacities(full, windowed).items())

    working_slots = snapshots = 0
    if bytes_per_slot:
        slots = free_bytes // _STATE_SHARE // bytes_per_slot
        room = max(slots * 3 // 4, 1)
        max_sequences = min(max_sequences, room)
        working_slots = min(max_sequences * (2 if speculates else 1), room)  # backups take only what is left over
        snapshots = max(min(slots // 4, _SNAPSHOTS_PER_SEQUENCE * max_sequences), 1)
    return KVCacheConfig(
        precision=precision,
        groups=groups,
        context=min(context, full * PAGE_SIZE),
        step_tokens=step_tokens,
        max_sequences=max_sequences,
        working_slots=working_slots,
        snapshots=snapshots,
    )
