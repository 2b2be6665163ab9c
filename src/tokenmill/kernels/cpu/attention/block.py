"""The arithmetic of one tile of query rows against one block of keys: Q·K, softmax, P·V and the merge."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from ....formats import PANEL
from ..paging import head_at
from ..rows import row_at, sweep_lanes
from ..simd import (
    F32,
    Ptr,
    Vec,
    absolute,
    add_outer,
    cast,
    dot_pairs,
    exp,
    fma,
    full,
    inline,
    iota,
    join_lanes,
    load,
    load_part,
    log,
    max_lanes,
    maximum,
    prefetch,
    primitive,
    register_lanes,
    routine,
    split_lanes,
    store,
    store_part,
    sum_lanes,
    take_lanes,
    tanh,
    where,
)
from .problem import (
    KEY_SCALES_AT,
    KEYS_AT,
    KV_BLOCK,
    NEXT_KEYS_AT,
    OUTPUT,
    ROW_MAX,
    ROW_SUM,
    VALUE_PANEL,
    VALUE_SCALES_AT,
    VALUES_AT,
    AttentionArgs,
    Tile,
)


@primitive
def _multiply_add(
    total: Vec, a: Ptr, a_stride: int, starts: tuple[Ptr, ...], offset: int, scales: Any, paired: bool
) -> Vec:
    """Adds the outer product of a column of `a` and the panels at `offset`.

    Codes are dequantised in registers, to the same bits as in staging. `scales` has one lane, or one for each code.
    """
    whole_panel = len(starts) == 1 and not paired
    lanes = PANEL if whole_panel else register_lanes()
    places = [start + offset + lane for start in starts for lane in range(0, PANEL, lanes)]

    def column(i: int) -> Vec:
        x = cast(load(places[i], lanes), F32)
        if scales is None:
            return x
        return x * (scales if scales.lanes == 1 else take_lanes(scales, i * lanes, lanes))

    if whole_panel:
        return fma(load(a, 1, total.rows, a_stride), column(0), total)
    return add_outer(total, lambda row: load(a + row * a_stride, 1), column, dot_pairs if paired else fma)


@primitive
def _gathered_panels(base: Ptr, offsets: Ptr, count: int) -> Vec:
    return join_lanes([load(base + load(offsets + i, 1), PANEL) for i in range(count)])


@primitive
def _scales_of_step(scales: Any, i: int) -> Any:
    return load(scales + i, 1) if isinstance(scales, Ptr) else scales


@primitive
def _prefetch(starts: tuple[Ptr, ...], offset: int) -> None:
    for start in starts:
        prefetch(start + offset)


@primitive
def _gathered_pointers(base: Ptr, offsets: Ptr, count: int) -> tuple[Ptr, ...]:
    return tuple(base + load(offsets + i, 1) for i in range(count))


@primitive
def _strided_pointers(base: Ptr, distance: int, count: int) -> tuple[Ptr, ...]:
    return tuple(base + i * distance for i in range(count))


@inline
def _accumulate(
    start: Vec,
    a: Ptr,
    a_stride: int,
    b: tuple[Ptr, ...],
    b_stride: int,
    scales: Any,
    count: int,
    ahead: Any,
    paired: bool,
) -> Vec:
    """Returns `start` plus the sum of a[row, i] * b[i, lane] over i in order, where b is panels side by side.

    If b holds codes, `scales` is a vector with one for each lane, or a pointer to one for each i.
    It prefetches as much from `ahead` as it reads of b.
    """
    total = start
    for i in range(count):
        if ahead is not None:
            _prefetch(ahead, i * PANEL)
        total = _multiply_add(
            total, a + i, a_stride, b, i * b_stride, None if scales is None else _scales_of_step(scales, i), paired
        )
    return total


@routine
def qk_scores(a: AttentionArgs, tile: Tile, work: Ptr, offsets: Ptr, queries: Ptr, start: int, stop: int) -> None:
    """Computes a tile's scores Q·K for the panels that hold keys `start` to `stop` of the block.

    When the cache is read in place, this prefetches the block's values, and `pv_partials` the next block's keys.
    """
    for panel in range(start // (tile.panels * PANEL) * tile.panels, (stop + PANEL - 1) // PANEL, tile.panels):
        total = full(0, F32, tile.panels * PANEL, tile.rows)
        if tile.in_place:
            keys = _gathered_pointers(a.k.data, offsets + KEYS_AT + panel, tile.panels)
            ahead = _gathered_pointers(a.v.data, offsets + VALUES_AT + panel, tile.panels)
            scales_at = offsets + KEY_SCALES_AT + panel
            scales = None if a.k.scales is None else _gathered_panels(a.k.scales.data, scales_at, tile.panels)
            total = _accumulate(total, queries, a.qk_dim, keys, a.k.channel_stride, scales, a.qk_dim, ahead, False)
        else:
            keys = _strided_pointers(work + a.layout.keys + panel * a.qk_dim * PANEL, a.qk_dim * PANEL, tile.panels)
            total = _accumulate(total, queries, a.qk_dim, keys, PANEL, None, a.qk_dim, None, a.paired)
        store(work + a.layout.scores + panel * PANEL, total * a.scale if a.paired else total, KV_BLOCK)


@routine
def pv_partials(a: AttentionArgs, tile: Tile, work: Ptr, offsets: Ptr, start: int, stop: int) -> None:
    """Computes P·V over values `start` to `stop` of the block, into the tile's partials.

    No other slot is read, so unused and freed ones may hold NaN.
    """
    probs = work + a.layout.scores
    next_keys = offsets + NEXT_KEYS_AT  # the panels being prefetched
    prefetched = 0  # and how many of their elements
    for channel in range(0, a.v.head_dim, tile.panels * PANEL):
        total = full(0, F32, tile.panels * PANEL, tile.rows)
        if tile.in_place:
            for panel in range(start // PANEL, (stop + PANEL - 1) // PANEL):
                first = max(start, panel * PANEL)
                count = min(stop, (panel + 1) * PANEL) - first
                row = a.v.data + offsets[VALUES_AT + panel] + (first - panel * PANEL) * a.v.token_stride
                values = _strided_pointers(row + channel, PANEL, tile.panels)
                ahead = _gathered_pointers(a.k.data + prefetched, next_keys, tile.panels)
                prefetched += PANEL * PANEL
                if prefetched >= a.v.head_dim * PANEL:
                    next_keys = next_keys + tile.panels
                    prefetched = 0
                scales = (
                    None if a.v.scales is None else a.v.scales.data + offsets[VALUE_SCALES_AT + panel] + first % PANEL
                )
                total = _accumulate(
                    total, probs + first, KV_BLOCK, values, a.v.token_stride, scales, count, ahead, False
                )
        else:
            staged = work + a.layout.values + channel // PANEL * VALUE_PANEL + start * PANEL
            values = _strided_pointers(staged, VALUE_PANEL, tile.panels)
            total = _accumulate(total, probs + start, KV_BLOCK, values, PANEL, None, stop - start, None, False)
        store(work + a.layout.partials + OUTPUT + channel, total, a.partial_size)


@inline
def softcap_and_bias(
    a: AttentionArgs, scores: Ptr, start: int, stop: int, position: int, terms: tuple[Any, Any]
) -> None:
    """Applies logit soft-capping, ALiBi and the bias to a row's scores for keys `start` to `stop`, in place.

    The query's `position` counts from the start of the block. `terms` point to the row's slope, and to its bias.
    """
    slope, bias = terms
    for i in range(start // PANEL * PANEL, stop, PANEL):
        s = load(scores + i, PANEL)
        if a.softcap is not None:
            s = tanh(s / a.softcap) * a.softcap
        if a.alibi_slopes is not None:
            s -= absolute(cast(iota(PANEL) + i - position, F32)) * slope[0]
        if a.bias is not None:
            s += load_part(bias + i, PANEL, stop - i)
        store(scores + i, s)


@primitive
def _reduce_panels(total: Vec, x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Reduces `x` into `total` a panel at a time, so that the order is the same for any width of `x`."""
    return functools.reduce(lambda so_far, part: combine(part, so_far), split_lanes(x, PANEL), total)


@inline
def block_maximum(scores: Ptr, first_key: int, last_key: int, partial: Ptr) -> None:
    """Masks a row's scores outside `first_key` to `last_key` of the block, and stores their maximum in `partial`."""
    lanes = sweep_lanes()
    if first_key > 0 or last_key < KV_BLOCK - 1:
        for i in range(0, KV_BLOCK, PANEL):
            visible = (iota(PANEL) + i >= max(first_key, 0)) & (iota(PANEL) + i <= min(max(last_key, -1), KV_BLOCK))
            store(scores + i, where(visible, load(scores + i, PANEL), -math.inf))
    maxima = full(-math.inf, F32, PANEL)
    for i in range(0, KV_BLOCK, lanes):
        maxima = _reduce_panels(maxima, load(scores + i, lanes), maximum)
    store(partial + ROW_MAX, max_lanes(maxima))


@inline
def block_softmax(scores: Ptr, stop: int, partial: Ptr) -> None:
    """Replaces a row's scores up to `stop` by exp(score - maximum), and stores their sum beside it in `partial`."""
    lanes = sweep_lanes()
    row_max = load(partial + ROW_MAX, 1)
    shift = where(row_max > -math.inf, row_max, 0.0)
    total = full(0, F32, PANEL)
    for i in range(0, stop, lanes):
        probs = exp(load(scores + i, lanes) - shift)
        store(scores + i, probs)
        total = _reduce_panels(total, probs, operator.add)
    store(partial + ROW_SUM, sum_lanes(total))


@inline
def reset_partial(a: AttentionArgs, partial: Ptr) -> None:
    for i in range(0, a.partial_size, PANEL):
        store(partial + i, full(0, F32, PANEL))
    partial[ROW_MAX] = -math.inf


@inline
def merge_partial(a: AttentionArgs, accumulator: Ptr, partial: Ptr) -> None:
    """Merges a block's partial into a row's accumulator. This is the rescaling step of online softmax."""
    if partial[ROW_SUM] == 0:
        return  # the row sees no key of this block
    old_max = load(accumulator + ROW_MAX, 1)
    block_max = load(partial + ROW_MAX, 1)
    correction = exp(-absolute(block_max - old_max))
    old_scale = where(block_max > old_max, correction, 1.0)
    block_scale = where(block_max > old_max, 1.0, correction)
    store(accumulator + ROW_MAX, maximum(block_max, old_max))
    store(
        accumulator + ROW_SUM, fma(load(accumulator + ROW_SUM, 1), old_scale, load(partial + ROW_SUM, 1) * block_scale)
    )
    for i in range(OUTPUT, a.partial_size, PANEL):
        store(accumulator + i, fma(load(accumulator + i, PANEL), old_scale, load(partial + i, PANEL) * block_scale))


@inline
def _merge_sink(a: AttentionArgs, accumulator: Ptr, sink: Vec) -> None:
    """Merges a score without a value into a row's accumulator."""
    old_max = load(accumulator + ROW_MAX, 1)
    row_max = maximum(sink, old_max)
    shift = where(row_max > -math.inf, row_max, 0.0)
    old_scale = exp(old_max - shift)
    store(accumulator + ROW_MAX, row_max)
    store(accumulator + ROW_SUM, fma(load(accumulator + ROW_SUM, 1), old_scale, exp(sink - shift)))
    for i in range(OUTPUT, a.partial_size, PANEL):
        store(accumulator + i, load(accumulator + i, PANEL) * old_scale)


@inline
def write_output(a: AttentionArgs, accumulator: Ptr, token: int, head: int) -> None:
    """Divides a row's accumulated P·V by the softmax denominator, and writes it with its log-sum-exp (LSE)."""
    if a.sinks is not None:
        _merge_sink(a, accumulator, load(a.sinks + head, 1))
    row_sum = load(accumulator + ROW_SUM, 1)
    inverse = where(row_sum == 0.0, 0.0, 1.0 / row_sum)
    out = head_at(a.out, token, head)
    for i in range(0, a.v.head_dim, PANEL):
        store_part(out + i, load(accumulator + OUTPUT + i, PANEL) * inverse, a.v.head_dim - i)
    if a.lse is not None:
        store(row_at(a.lse, token) + head, log(row_sum) + accumulator[ROW_MAX])
