"""Divides attention's work evenly among programs, on the device, where the sequences' lengths are known.

The batch's keys give one size for a split (flash decoding), and each sequence gets as many splits as its own keys need.
So one long sequence among short ones is spread over the whole GPU. A sequence with one split writes its result at once.
The others write a partial result for each row and split, which a last kernel merges.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....formats import Scoring, Sequences
from ..runtime import View, count_of, launch, load_raw, max_tiles, store, strided, varying

MIN_KEYS_PER_SPLIT = 256  # so that a short context is not split
_SEQUENCES = tl.constexpr(256)  # taken at a time
_MIN_KEYS = tl.constexpr(MIN_KEYS_PER_SPLIT)


class Schedule(NamedTuple):
    """Each list of starts has an entry for each sequence, and then the total. All count for one KV head."""

    splits: View  # of each sequence
    work_starts: View  # in programs: one for each tile and split
    merge_starts: View  # in rows to merge
    partial_starts: View  # in partial results


class Bounds(NamedTuple):
    """The most that a schedule's totals can be, whatever the lengths."""

    programs: int
    merged_rows: int
    partial_rows: int


@triton.jit
def _sizes(query_starts: View, kv_lengths: View, each: tl.tensor, exists: tl.tensor, reach: tl.tensor) -> tl.tuple:
    """Returns the sequences' numbers of queries, and of keys that those can see."""
    tokens = (load_raw(query_starts, (each + 1,), exists) - load_raw(query_starts, (each,), exists)).to(tl.int64)
    return tokens, tl.minimum(load_raw(kv_lengths, (each,), exists).to(tl.int64), tokens + reach)


@triton.jit
def _store_starts(starts: View, each: tl.tensor, exists: tl.tensor, before: tl.tensor, sizes: tl.tensor) -> tl.tensor:
    """Continues a list of starts, whose total so far is `before`, and returns its new total."""
    store(starts, (each,), before + tl.cumsum(sizes, 0) - sizes, exists)
    return before + tl.sum(sizes)


@triton.jit
def _schedule_attention(
    query_starts: View,
    kv_lengths: View,
    sequences: tl.tensor,
    reach: tl.tensor,
    gqa_ratio: tl.tensor,
    block_m: tl.tensor,
    shares: tl.tensor,
    schedule: Schedule,
) -> None:
    sequences = count_of(sequences)
    total = tl.cast(0, tl.int64)
    for first in range(0, sequences, _SEQUENCES):
        each = first + tl.arange(0, _SEQUENCES)
        tokens, keys = _sizes(query_starts, kv_lengths, each, each < sequences, reach)
        total += tl.sum(tl.cdiv(tokens * gqa_ratio, block_m) * keys)
    split_size = tl.maximum(tl.cdiv(total, count_of(shares)), _MIN_KEYS)
    work = tl.cast(0, tl.int64)
    merged = tl.cast(0, tl.int64)
    partial = tl.cast(0, tl.int64)
    for first in range(0, sequences + 1, _SEQUENCES):
        each = first + tl.arange(0, _SEQUENCES)
        tokens, keys = _sizes(query_starts, kv_lengths, each, each < sequences, reach)
        splits = tl.maximum(tl.cdiv(keys, split_size), 1)
        rows = tokens * gqa_ratio
        split_rows = tl.where(splits > 1, rows, 0)
        listed = each <= sequences
        store(schedule.splits, (each,), splits, listed)
        work = _store_starts(schedule.work_starts, each, listed, work, tl.cdiv(rows, block_m) * splits)
        merged = _store_starts(schedule.merge_starts, each, listed, merged, split_rows)
        partial = _store_starts(schedule.partial_starts, each, listed, partial, split_rows * splits)


def schedule_of(
    sequences: Sequences, scoring: Scoring, rows: int, gqa_ratio: int, block_m: int, shares: int, longest: int
) -> tuple[Schedule, Bounds]:
    """Schedules `rows` (token, query head) pairs in tiles of `block_m`, over sequences of at most `longest` keys.

    No program gets more than one of so many `shares` of the work, unless that is below the smallest split.
    """
    count = sequences.page_table.shape[0]
    lists = torch.empty((4, count // 4 * 4 + 4), dtype=torch.int32, device=sequences.kv_lengths.device)  # aligned rows
    schedule = Schedule(*map(strided, lists))
    reach = min(min(scoring.before, scoring.chunk or scoring.before) + scoring.after, 2**31 - 1)
    lengths = strided(sequences.query_starts), strided(sequences.kv_lengths)
    launch(_schedule_attention, (1,), *lengths, varying(count), reach, gqa_ratio, block_m, varying(shares), schedule)
    # A tile has keys / split_size splits, rounded up. Those quotients add up to `shares` at most, and in a tile that is
    # split the quotient is above 1, so that rounding it up at most doubles it.
    tiles = max_tiles(rows, count, block_m)
    most_splits = min(max(-(-longest // MIN_KEYS_PER_SPLIT), 1), shares)
    merged_rows = min(rows, shares * block_m) if most_splits > 1 else 0
    return schedule, Bounds(
        programs=tiles + min(shares, tiles * (most_splits - 1)),
        merged_rows=merged_rows,
        partial_rows=min(merged_rows * most_splits, 2 * shares * block_m),
    )
