"""Sizes the cache for the networks that have been loaded, and for the memory that they have left."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..cache import (
    PAGE_SIZE,
    CacheSpec,
    KVCacheConfig,
    PagedCacheSpec,
    Precision,
    RecurrentCacheSpec,
    Visibility,
    plan_cache,
)
from .config import EngineConfig
from .placement import free_memory
from .ranks import Ranks


class Sharing(NamedTuple):
    """Says that other models have, or will have, their place in the same memory. The cache then takes half as much."""

    reserved_bytes: int  # that those which are loaded may still come to use


def bytes_per_token(specs: Sequence[CacheSpec], precision: Precision) -> collections.Counter[Visibility]:
    """Returns what a token takes in each group of layers."""
    sizes: collections.Counter[Visibility] = collections.Counter()
    for spec in specs:
        if isinstance(spec, PagedCacheSpec):
            sizes[spec.visibility] += spec.bytes_per_token(precision)
    return sizes


def _bytes_per_slot(specs: Sequence[CacheSpec]) -> int:
    return sum(spec.bytes_per_slot for spec in specs if isinstance(spec, RecurrentCacheSpec))


def cache_bytes(specs: Sequence[CacheSpec], config: KVCacheConfig) -> int:
    """Returns the memory that the cache takes when all of it is in use."""
    by_group = bytes_per_token(specs, config.precision)
    pages = sum(by_group[group.visibility] * group.pages * PAGE_SIZE for group in config.groups)
    return pages + _bytes_per_slot(specs) * (config.working_slots + config.snapshots)


def size_cache(
    specs: Sequence[CacheSpec],
    precision: Precision,
    config: EngineConfig,
    context: int,
    step_tokens: int,
    device: torch.device,
    ranks: Ranks | None,
    sharing: Sharing | None,
) -> KVCacheConfig:
    """All ranks have the same page numbers, so the one with the least room decides."""
    by_group = bytes_per_token(specs, precision)
    sizes = [_bytes_per_slot(specs), *by_group.values()]
    free = free_memory(device)
    if sharing:
        free = max(free - sharing.reserved_bytes, 0) // (2 if config.cache_tokens is None else 1)
    if ranks:
        free //= ranks.coordinator.launch.local_ranks if device.type == "cpu" else 1
        frees, *needs = zip(*ranks.coordinator.control.all_gather_object([free, *sizes]), strict=True)
        free = min(frees)
        sizes = list(map(max, needs))
    return plan_cache(
        bytes_per_token=dict(zip(by_group, sizes[1:], strict=True)),
        bytes_per_slot=sizes[0],
        free_bytes=free,
        precision=precision,
        context=context,
        cache_tokens=config.cache_tokens,
        step_tokens=step_tokens,
        max_sequences=config.max_sequences,
        prefix_cache=config.prefix_cache and bool(by_group or sizes[0]),
        speculates=config.speculate is not None,
    )
