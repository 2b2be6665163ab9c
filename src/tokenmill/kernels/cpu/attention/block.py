"""The arithmetic: a tile of rows against a block of keys, and the folding of partials."""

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
    tanh,
    where,
)
from .problem import BLOCK, KEYS_AT, NEXT_KEYS_AT, PEAK, VALUE_PANEL, VALUES, VALUES_AT, WEIGHT, Problem, Tile


@primitive
def _multiply_add(total: Vec, a: Ptr, a_stride: int, starts: tuple[Ptr, ...], offset: int, paired: bool) -> Vec:
    if len(starts) == 1 and not paired:
        return fma(load(a, 1, total.rows, a_stride), load(starts[0] + offset, PANEL), total)
    lanes = register_lanes()
    places = [start + offset + lane for start in starts for lane in range(0, PANEL, lanes)]
    return add_outer(
        total, lambda row: load(a + row * a_stride, 1), lambda i: load(places[i], lanes), dot_pairs if paired else fma
    )


@primitive
def _fetch(starts: tuple[Ptr, ...], offset: int) -> None:
    for start in starts:
        prefetch(start + offset)


@primitive
def _listed(base: Ptr, offsets: Ptr, count: int) -> tuple[Ptr, ...]:
    return tuple(base + load(offsets + i, 1) for i in range(count))


@primitive
def _spaced(base: Ptr, distance: int, count: int) -> tuple[Ptr, ...]:
    return tuple(base + i * distance for i in range(count))


@inline
def _accumulate(
    start: Vec, a: Ptr, a_stride: int, b: tuple[Ptr, ...], b_stride: int, count: int, ahead: Any, paired: bool
) -> Vec:
    """total[row, lane] += a[row, i] * b[i, lane] for each i in order, where b is panels side by side.

    Fetches as much from `ahead` as it reads of b.
    """
    total = start
    for i in range(count):
        if ahead is not None:
            _fetch(ahead, i * PANEL)
        total = _multiply_add(total, a + i, a_stride, b, i * b_stride, paired)
    return total


@routine
def score(a: Problem, tile: Tile, work: Ptr, offsets: Ptr, queries: Ptr, start: int, stop: int) -> None:
    """Scores a tile against the panels that hold keys `start` to `stop` of the block.

    Reading the cache in place, this fetches the block's values, and `weigh` fetches the next block's keys.
    """
    for panel in range(start // (tile.panels * PANEL) * tile.panels, (stop + PANEL - 1) // PANEL, tile.panels):
        total = full(0, F32, tile.panels * PANEL, tile.rows)
        if tile.in_place:
            keys = _listed(a.k.data, offsets + KEYS_AT + panel, tile.panels)
            ahead = _listed(a.v.data, offsets + VALUES_AT + panel, tile.panels)
            total = _accumulate(total, queries, a.depth, keys, a.k.channel_stride, a.depth, ahead, False)
        else:
            keys = _spaced(work + a.at.keys + panel * a.depth * PANEL, a.depth * PANEL, tile.panels)
            total = _accumulate(total, queries, a.depth, keys, PANEL, a.depth, None, a.paired)
        store(work + a.at.scores + panel * PANEL, total * a.scale if a.paired else total, BLOCK)


@routine
def weigh(a: Problem, tile: Tile, work: Ptr, offsets: Ptr, start: int, stop: int) -> None:
    """Sums values `start` to `stop` under a tile's weights. No other slot is read, so unused ones may hold NaN."""
    weights = work + a.at.scores
    next_keys, fetched = offsets + NEXT_KEYS_AT, 0  # the panels being fetched, and how far
    for channel in range(0, a.v.size, tile.panels * PANEL):
        total = full(0, F32, tile.panels * PANEL, tile.rows)
        if tile.in_place:
            for panel in range(start // PANEL, (stop + PANEL - 1) // PANEL):
                first = max(start, panel * PANEL)
                count = min(stop, (panel + 1) * PANEL) - first
                row = a.v.data + offsets[VALUES_AT + panel] + (first - panel * PANEL) * a.v.token_stride
                values = _spaced(row + channel, PANEL, tile.panels)
                ahead = _listed(a.k.data + fetched, next_keys, tile.panels)
                fetched += PANEL * PANEL
                if fetched >= a.v.size * PANEL:
                    next_keys = next_keys + tile.panels
                    fetched = 0
                total = _accumulate(total, weights + first, BLOCK, values, a.v.token_stride, count, ahead, False)
        else:
            staged = work + a.at.values + channel // PANEL * VALUE_PANEL + start * PANEL
            values = _spaced(staged, VALUE_PANEL, tile.panels)
            total = _accumulate(total, weights + start, BLOCK, values, PANEL, stop - start, None, False)
        store(work + a.at.partials + VALUES + channel, total, a.partial_size)


@inline
def adjust(a: Problem, scores: Ptr, start: int, stop: int, position: int, terms: tuple[Any, Any]) -> None:
    """Caps and biases a row's scores, in the panels of keys `start` to `stop`.

    The query's `position` counts from the start of the block. `terms` point to the row's slope, and to its bias.
    """
    slope, bias = terms
    for i in range(start // PANEL * PANEL, stop, PANEL):
        s = load(scores + i, PANEL)
        if a.softcap is not None:
            s = tanh(s / a.softcap) * a.softcap
        if a.slopes is not None:
            s -= absolute(cast(iota(PANEL) + i - position, F32)) * slope[0]
        if a.bias is not None:
            s += load_part(bias + i, PANEL, stop - i)
        store(scores + i, s)


@primitive
def _combined(total: Vec, x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """A panel at a time, so that the order is the same for any width of `x`."""
    return functools.reduce(lambda so_far, part: combine(part, so_far), split_lanes(x, PANEL), total)


@inline
def soften(scores: Ptr, stop: int, low: int, high: int, partial: Ptr) -> None:
    """Turns a row's scores up to `stop` into weights, and fills its partial's header. It sees keys `low` to `high`."""
    lanes = sweep_lanes()
    if low > 0 or high < BLOCK - 1:
        for i in range(0, BLOCK, PANEL):
            seen = (iota(PANEL) + i >= max(low, 0)) & (iota(PANEL) + i <= min(max(high, -1), BLOCK))
            store(scores + i, where(seen, load(scores + i, PANEL), -math.inf))
    peaks = full(-math.inf, F32, PANEL)
    for i in range(0, BLOCK, lanes):
        peaks = _combined(peaks, load(scores + i, lanes), maximum)
    peak = max_lanes(peaks)
    shift = where(peak > -math.inf, peak, 0.0)
    total = full(0, F32, PANEL)
    for i in range(0, stop, lanes):
        weights = exp(load(scores + i, lanes) - shift)
        store(scores + i, weights)
        total = _combined(total, weights, operator.add)
    store(partial + PEAK, peak)
    store(partial + WEIGHT, sum_lanes(total))


@inline
def clear(a: Problem, total: Ptr) -> None:
    for i in range(0, a.partial_size, PANEL):
        store(total + i, full(0, F32, PANEL))
    total[PEAK] = -math.inf


@inline
def fold(a: Problem, total: Ptr, partial: Ptr) -> None:
    if partial[WEIGHT] == 0:
        return  # the row sees no key of this block
    old = load(total + PEAK, 1)
    new = load(partial + PEAK, 1)
    lesser = exp(-absolute(new - old))
    keep = where(new > old, lesser, 1.0)
    take = where(new > old, 1.0, lesser)
    store(total + PEAK, maximum(new, old))
    store(total + WEIGHT, fma(load(total + WEIGHT, 1), keep, load(partial + WEIGHT, 1) * take))
    for i in range(VALUES, a.partial_size, PANEL):
        store(total + i, fma(load(total + i, PANEL), keep, load(partial + i, PANEL) * take))


@inline
def finish(a: Problem, total: Ptr, token: int, head: int) -> None:
    weight = load(total + WEIGHT, 1)
    inverse = where(weight == 0.0, 0.0, 1.0 / weight)
    out = head_at(a.out, token, head)
    for i in range(0, a.v.size, PANEL):
        store_part(out + i, load(total + VALUES + i, PANEL) * inverse, a.v.size - i)
    if a.lse is not None:
        store(row_at(a.lse, token) + head, log(weight) + total[PEAK])
