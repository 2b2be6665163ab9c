"""A tile of queries against a range of keys, with a running softmax.

A tile's rows are (token, query head) pairs of one sequence and one KV head, so the heads of a group share each load of
the keys, and a decoding sequence still fills a tensor-core tile. Scores are kept in units of log 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..activation import tanh
from ..codec import Pages, read_tokens
from ..runtime import View, address, fetch, find_tile, load, store
from ..tensor_cores import dot

_LOG2_E = tl.constexpr(1.4426950408889634)
_NEVER = tl.constexpr(float("-inf"))
_FEWEST_KEYS = tl.constexpr(128)  # in a split, so that a short context leaves most splits idle


class Batch(NamedTuple):
    """`Sequences`, and how many there are."""

    sequences: int
    page_table: View
    query_starts: View
    kv_lengths: View
    kv_starts: View | None
    later: View | None
    earlier: View | None


class Scores(NamedTuple):
    """As `Scoring`."""

    scale: float
    softcap: float | None
    slopes: View | None
    bias: View | None
    before: int
    after: int
    chunk: int | None


class Tile(NamedTuple):
    HEIGHT: Any
    KEYS: Any
    GROUP: Any  # query heads for each KV head
    OPERAND: Any  # the type in which both products take their factors


@triton.jit
def _of_sequence(values: View | None, sequence: tl.tensor) -> tl.tensor:
    return tl.cast(0, tl.int64) if values is None else tl.load(address(values, (sequence,))).to(tl.int64)


@triton.jit
def _visible(scores: Scores, position: tl.tensor, earlier: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The query at `position` sees the keys from the first result up to the second."""
    low = position - scores.before
    if scores.chunk is not None:
        low = tl.maximum(low, position - (position + earlier) % scores.chunk)
    high = position + scores.after + 1
    return tl.minimum(tl.maximum(low, 0), length).to(tl.int32), tl.minimum(tl.maximum(high, 0), length).to(tl.int32)


@triton.jit
def _own_keys(first: tl.tensor, last: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """This split's share of the keys. It follows the sequence's own length, which the host does not know."""
    first = first // KEYS * KEYS
    share = tl.maximum(tl.cdiv(last - first, tl.num_programs(2)), _FEWEST_KEYS)
    share = (share + KEYS - 1) // KEYS * KEYS
    first += tl.program_id(2) * share
    return first, tl.minimum(first + share, last)


@triton.jit
def _queries(q: View, keys: Pages, token: tl.tensor, head: tl.tensor, held: tl.tensor, tile: Tile) -> tl.tensor:
    channels = tl.arange(0, keys.WIDTH)[None, :]
    return fetch(q, (token, head, channels), held & (channels < keys.SIZE)).to(tile.OPERAND)


@triton.jit
def attend(
    q: View,
    keys: Pages,
    q_tail: View | None,
    k_tail: Pages | None,
    values: Pages | None,
    batch: Batch,
    scores: Scores,
    out: View,
    lse: View | None,
    tile: Tile,
) -> None:
    """The grid is (tiles, KV heads, splits). Without `values`, the keys are the values too.

    `out` is [splits, tokens, heads, size], and `lse` [splits, tokens, heads].
    """
    latest_first = tl.num_programs(0) - 1 - tl.program_id(0)  # in a causal prefill, those take longest
    sequence, first_row = find_tile(batch.query_starts, batch.sequences, latest_first, tile.GROUP, tile.HEIGHT)
    if sequence >= batch.sequences:
        return
    kv_head = tl.program_id(1)
    rows = first_row + tl.arange(0, tile.HEIGHT)[:, None]
    start = _of_sequence(batch.query_starts, sequence)
    length = _of_sequence(batch.kv_lengths, sequence)
    tokens = _of_sequence(batch.query_starts, sequence + 1) - start
    query = rows // tile.GROUP
    head = kv_head * tile.GROUP + rows % tile.GROUP
    held = query < tokens
    position = length + _of_sequence(batch.later, sequence) - tokens + query
    low, high = _visible(scores, position, _of_sequence(batch.earlier, sequence), length)
    first_visible = tl.min(low)
    begin, end = _own_keys(first_visible, tl.max(tl.where(held, high, 0)), tile.KEYS)
    all_from, all_until = tl.max(tl.where(held, low, 0)), tl.minimum(tl.min(high), end)  # every row sees these
    skipped = _of_sequence(batch.kv_starts, sequence).to(tl.int32)

    queries = _queries(q, keys, start + query, head, held, tile)
    if q_tail is not None:
        tails = _queries(q_tail, k_tail, start + query, head, held, tile)
    if scores.slopes is not None:
        slopes = _LOG2_E * load(scores.slopes, (sequence, head), held)
    WIDTH: tl.constexpr = keys.WIDTH if values is None else values.WIDTH
    peak = tl.full((tile.HEIGHT,), _NEVER, tl.float32)
    total = tl.zeros((tile.HEIGHT,), tl.float32)
    mixed = tl.zeros((tile.HEIGHT, WIDTH), tl.float32)

    for first in range(begin, end, tile.KEYS):
        each = first + tl.arange(0, tile.KEYS)
        key = each[None, :]
        # Pages before the window may have been freed and hold NaN, which a probability of 0 would not cancel.
        exists = (first_visible <= each[:, None]) & (each[:, None] < end)
        stored = skipped + each[:, None]
        page = fetch(batch.page_table, (sequence, stored // keys.rows), exists)
        row = stored % keys.rows
        k = read_tokens(keys, page, kv_head, row, exists).to(tile.OPERAND)
        s = dot(queries, tl.trans(k), None)
        if q_tail is not None:
            s = dot(tails, tl.trans(read_tokens(k_tail, page, kv_head, row, exists).to(tile.OPERAND)), s)
        if scores.softcap is None:
            s *= scores.scale * _LOG2_E
        else:
            s = scores.softcap * _LOG2_E * tanh(s * (scores.scale / scores.softcap))
        if scores.slopes is not None:
            s -= slopes * tl.abs(position - key).to(tl.float32)
        if scores.bias is not None:
            s += _LOG2_E * load(scores.bias, (sequence, head, query, key), held & (key < end))
        if (first < all_from) | (first + tile.KEYS > all_until):
            s = tl.where((low <= key) & (key < tl.minimum(high, end)), s, _NEVER)

        higher = tl.maximum(peak, tl.max(s, 1))
        base = tl.where(higher == _NEVER, 0.0, higher)
        weights = tl.exp2(s - base[:, None])
        kept = tl.exp2(peak - base)
        peak = higher
        total = total * kept + tl.sum(weights, 1)
        v = k if values is None else read_tokens(values, page, kv_head, row, exists).to(tile.OPERAND)
        mixed = dot(weights.to(tile.OPERAND), v, mixed * kept[:, None])

    channels = tl.arange(0, WIDTH)[None, :]
    size = keys.SIZE if values is None else values.SIZE
    mixed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    store(out, (tl.program_id(2), start + query, head, channels), mixed, held & (channels < size))
    if lse is not None:
        store(lse, (tl.program_id(2), start + query, head), ((peak + tl.log2(total)) / _LOG2_E)[:, None], held)
