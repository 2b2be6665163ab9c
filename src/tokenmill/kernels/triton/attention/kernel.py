"""A tile of queries against a range of keys, with FlashAttention's online softmax.

A tile's rows are (token, query head) pairs of one sequence and one KV head, so the heads of a group share each load of
the keys, and a decoding sequence still fills a tensor-core tile. Scores are scaled by log2(e), for `exp2`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..activation import tanh
from ..codec import Pages, read_tokens
from ..runtime import View, address, count_of, find_tile, load, load_raw, store
from ..tensor_cores import dot
from .schedule import Schedule

_LOG2_E = tl.constexpr(1.4426950408889634)
_NEG_INF = tl.constexpr(float("-inf"))


class Batch(NamedTuple):
    """The kernel's view of `Sequences`, with their number."""

    sequences: int  # as `varying` passes them
    page_table: View
    query_starts: View
    kv_lengths: View
    kv_starts: View | None
    keys_after: View | None
    keys_before: View | None


class Scores(NamedTuple):
    """The kernel's view of `Scoring`."""

    scale: float
    softcap: float | None
    slopes: View | None
    bias: View | None
    sinks: View | None
    window_left: int
    window_right: int
    chunk: int | None


class Results(NamedTuple):
    out: View  # [tokens, heads, head_dim]
    lse: View | None  # [tokens, heads]
    partial_out: View  # float32 [partial rows, KV heads, head_dim]: the splits of a row follow each other
    partial_lse: View


class Tile(NamedTuple):
    BLOCK_M: Any  # query rows
    BLOCK_N: Any  # keys
    GQA_RATIO: Any  # query heads for each KV head
    OPERAND: Any  # the type in which Q·K and P·V take their operands


@triton.jit
def of_sequence(values: View | None, sequence: tl.tensor) -> tl.tensor:
    return tl.cast(0, tl.int64) if values is None else tl.load(address(values, (sequence,))).to(tl.int64)


@triton.jit
def _visible_keys(scores: Scores, position: tl.tensor, keys_before: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Returns the start and the end of the keys that the query at `position` sees."""
    low = position - scores.window_left
    if scores.chunk is not None:
        low = tl.maximum(low, position - (position + keys_before) % scores.chunk)
    high = position + scores.window_right + 1
    return tl.minimum(tl.maximum(low, 0), length).to(tl.int32), tl.minimum(tl.maximum(high, 0), length).to(tl.int32)


@triton.jit
def _split_range(
    first: tl.tensor, last: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Returns this split's part of a range of keys, in whole blocks."""
    first = first // BLOCK_N * BLOCK_N
    split_size = tl.cdiv(tl.cdiv(tl.maximum(last - first, 0), splits), BLOCK_N) * BLOCK_N
    first += split * split_size
    return first, tl.minimum(first + split_size, last)


@triton.jit
def _load_queries(
    q: View, keys: Pages, token: tl.tensor, head: tl.tensor, row_mask: tl.tensor, tile: Tile
) -> tl.tensor:
    channels = tl.arange(0, keys.BLOCK_D)[None, :]
    return load_raw(q, (token, head, channels), row_mask & (channels < keys.HEAD_DIM)).to(tile.OPERAND)


@triton.jit
def attend(
    q: View,
    keys: Pages,
    q_tail: View | None,
    k_tail: Pages | None,
    values: Pages | None,
    batch: Batch,
    scores: Scores,
    schedule: Schedule,
    results: Results,
    tile: Tile,
) -> None:
    """Attends one tile of rows to one split of its keys. The grid is (programs of the schedule, KV heads).

    Without `values`, the keys are the values too, as in MLA.
    """
    latest_first = tl.num_programs(0) - 1 - tl.program_id(0)  # in a causal prefill, those take longest
    sequence, work = find_tile(schedule.work_starts, count_of(batch.sequences), latest_first, 1, 1)
    if sequence >= count_of(batch.sequences):
        return
    kv_head = tl.program_id(1)
    start = of_sequence(batch.query_starts, sequence)
    length = of_sequence(batch.kv_lengths, sequence)
    tokens = of_sequence(batch.query_starts, sequence + 1) - start
    splits = of_sequence(schedule.splits, sequence).to(tl.int32)
    tiles = tl.cdiv(tokens * tile.GQA_RATIO, tile.BLOCK_M).to(tl.int32)
    split = work // tiles  # so that neighbouring programs read the same keys
    rows = work % tiles * tile.BLOCK_M + tl.arange(0, tile.BLOCK_M)[:, None]
    query = rows // tile.GQA_RATIO
    head = kv_head * tile.GQA_RATIO + rows % tile.GQA_RATIO
    row_mask = query < tokens
    position = length + of_sequence(batch.keys_after, sequence) - tokens + query
    low, high = _visible_keys(scores, position, of_sequence(batch.keys_before, sequence), length)
    first_visible = tl.min(low)
    begin, end = _split_range(first_visible, tl.max(tl.where(row_mask, high, 0)), split, splits, tile.BLOCK_N)
    all_from = tl.max(tl.where(row_mask, low, 0))  # every row sees these keys, so they need no mask
    all_until = tl.minimum(tl.min(high), end)
    skipped = of_sequence(batch.kv_starts, sequence).to(tl.int32)

    queries = _load_queries(q, keys, start + query, head, row_mask, tile)
    if q_tail is not None:
        tails = _load_queries(q_tail, k_tail, start + query, head, row_mask, tile)
    if scores.slopes is not None:
        slopes = _LOG2_E * load(scores.slopes, (sequence, head), row_mask)
    BLOCK_D: tl.constexpr = keys.BLOCK_D if values is None else values.BLOCK_D
    row_max = tl.full((tile.BLOCK_M,), _NEG_INF, tl.float32)
    row_sum = tl.zeros((tile.BLOCK_M,), tl.float32)
    acc = tl.zeros((tile.BLOCK_M, BLOCK_D), tl.float32)

    for first in range(begin, end, tile.BLOCK_N):
        key_ids = first + tl.arange(0, tile.BLOCK_N)
        key = key_ids[None, :]
        # Pages before the window may have been freed and hold NaN, which a probability of 0 would not cancel.
        key_mask = (first_visible <= key_ids[:, None]) & (key_ids[:, None] < end)
        stored = skipped + key_ids[:, None]
        page = load_raw(batch.page_table, (sequence, stored // count_of(keys.page_size)), key_mask)
        row = stored % count_of(keys.page_size)
        k = read_tokens(keys, page, kv_head, row, key_mask).to(tile.OPERAND)
        s = dot(queries, tl.trans(k), None)
        if q_tail is not None:
            s = dot(tails, tl.trans(read_tokens(k_tail, page, kv_head, row, key_mask).to(tile.OPERAND)), s)
        if scores.softcap is None:
            s *= scores.scale * _LOG2_E
        else:
            s = scores.softcap * _LOG2_E * tanh(s * (scores.scale / scores.softcap))
        if scores.slopes is not None:
            s -= slopes * tl.abs(position - key).to(tl.float32)
        if scores.bias is not None:
            s += _LOG2_E * load(scores.bias, (sequence, head, query, key), row_mask & (key < end))
        if (first < all_from) | (first + tile.BLOCK_N > all_until):
            s = tl.where((low <= key) & (key < tl.minimum(high, end)), s, _NEG_INF)

        new_max = tl.maximum(row_max, tl.max(s, 1))
        shift = tl.where(new_max == _NEG_INF, 0.0, new_max)
        probs = tl.exp2(s - shift[:, None])
        correction = tl.exp2(row_max - shift)
        row_max = new_max
        row_sum = row_sum * correction + tl.sum(probs, 1)
        v = k if values is None else read_tokens(values, page, kv_head, row, key_mask).to(tile.OPERAND)
        acc = dot(probs.to(tile.OPERAND), v, acc * correction[:, None])

    if scores.sinks is not None:
        sinks = _LOG2_E * tl.sum(load(scores.sinks, (head,), row_mask), 1)  # of one column
        sinks = tl.where(split == 0, sinks, _NEG_INF)  # only one split counts them
        total_max = tl.maximum(row_max, sinks)
        total_shift = tl.where(total_max == _NEG_INF, 0.0, total_max)
        rescale = tl.exp2(row_max - total_shift)
        row_max = total_max
        row_sum = row_sum * rescale + tl.exp2(sinks - total_shift)
        acc *= rescale[:, None]
    channels = tl.arange(0, BLOCK_D)[None, :]
    head_dim = keys.HEAD_DIM if values is None else values.HEAD_DIM
    acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
    lse = ((row_max + tl.log2(row_sum)) / _LOG2_E)[:, None]
    if splits == 1:
        store(results.out, (start + query, head, channels), acc, row_mask & (channels < head_dim))
        if results.lse is not None:
            store(results.lse, (start + query, head), lse, row_mask)
    else:
        partial = of_sequence(schedule.partial_starts, sequence) + rows * splits + split
        store(results.partial_out, (partial, kv_head, channels), acc, row_mask & (channels < head_dim))
        store(results.partial_lse, (partial, kv_head), lse, row_mask)
