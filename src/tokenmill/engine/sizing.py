"""Sizes the cache for the networks that have been loaded, and for the memory that they have left."""

import collections
from collections.abc import Sequence

import torch

from ..cache import CacheSpec, KVCacheConfig, PagedCacheSpec, Precision, RecurrentCacheSpec, Visibility, plan_cache
from .config import EngineConfig
from .placement import free_memory
from .ranks import Ranks


def bytes_per_token(specs: Sequence[CacheSpec], precision: Precision) -> collections.Counter[Visibility]:
    """Returns what a token takes in each group of layers."""
    sizes: collections.Counter[Visibility] = collections.Counter()
    for spec in specs:
        if isinstance(spec, PagedCacheSpec):
            sizes[spec.visibility] += spec.bytes_per_token(precision)
    return sizes


def size_cache(
    specs: Sequence[CacheSpec],
    precision: Precision,
    config: EngineConfig,
    context: int,
    device: torch.device,
    ranks: Ranks | None,
) -> KVCacheConfig:
    """All ranks have the same page numbers, so the one with the least room decides."""
    by_group = bytes_per_token(specs, precision)
    sizes = [sum(spec.bytes_per_slot for spec in specs if isinstance(spec, RecurrentCacheSpec)), *by_group.values()]
    free = free_memory(device)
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
        step_tokens=config.step_tokens,
        max_sequences=config.max_sequences,
        prefix_cache=config.prefix_cache,
        speculates=config.speculate is not None,
    )
