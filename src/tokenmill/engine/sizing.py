"""Divides the free memory among pages and recurrent states."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..cache import PAGE_SIZE, PRECISIONS, PagedState, PagePool, RecurrentState, SlotPool, State
from .config import EngineConfig
from .placement import free_memory
from .ranks import Ranks
from .request import Request
from .scheduler import Scheduler
from .snapshots import SnapshotScheduler
from .worker import RunnerLimits

_IDLE_SHARE = 16  # by default, prefixes that nobody is using take up to this fraction of the free memory
_STATE_SHARE = 4  # and recurrent states and their snapshots up to this one


class Sizes(NamedTuple):
    scheduler: Scheduler[Request]
    room: RunnerLimits
    slots: SlotPool | None
    bytes_per_token: int


def _pool(options: EngineConfig, context: int, bytes_per_token: int, free: int) -> PagePool:
    fitting = free // max(bytes_per_token, 1)
    if options.cache_tokens is None:
        idle = fitting // _IDLE_SHARE // PAGE_SIZE * options.prefix_cache
        wanted = options.max_sequences * -(-context // PAGE_SIZE) + idle
        return PagePool(max(min(fitting // 2 // PAGE_SIZE, wanted, 2**31 // PAGE_SIZE), 1), idle)
    if options.cache_tokens > fitting:
        raise ValueError(f"cache_tokens is {options.cache_tokens}, but the free memory holds only {fitting}")
    pages = -(-options.cache_tokens // PAGE_SIZE)
    return PagePool(pages, pages * options.prefix_cache)


def size_for(
    states: Sequence[State], options: EngineConfig, context: int, device: torch.device, ranks: Ranks | None
) -> Sizes:
    """All ranks have the same page numbers, so the one with the least room decides."""
    precision = PRECISIONS[options.kv_cache]
    step_tokens = options.step_tokens
    sequences = options.max_sequences
    bytes_per_token = sum(state.bytes_per_token(precision) for state in states if isinstance(state, PagedState))
    bytes_per_slot = sum(state.bytes_per_slot for state in states if isinstance(state, RecurrentState))
    free = free_memory(device)
    if ranks:
        free //= ranks.coordinator.launch.local_ranks if device.type == "cpu" else 1
        frees, *needs = zip(
            *ranks.coordinator.control.all_gather_object([free, bytes_per_token, bytes_per_slot]), strict=True
        )
        free = min(frees)
        bytes_per_token, bytes_per_slot = map(max, needs)
    pool = _pool(options, context, bytes_per_token, free)
    slots = None
    scheduler: Scheduler[Request] = Scheduler(pool, step_tokens, sequences)
    if bytes_per_slot:
        fitting = free // _STATE_SHARE // bytes_per_slot
        each = 2 if options.speculate else 1
        sequences = max(min(sequences, fitting * 3 // 4 // each), 1)
        slots = SlotPool(sequences * each, max(min(fitting // 4, 4 * sequences), 1))
        scheduler = SnapshotScheduler(pool, slots, step_tokens, sequences)
    sampled = max(step_tokens, sequences) if options.speculate else sequences
    room = RunnerLimits(
        pool.capacity, min(context, pool.capacity * PAGE_SIZE), step_tokens, sequences, sampled, device, ranks
    )
    return Sizes(scheduler, room, slots, bytes_per_token)
