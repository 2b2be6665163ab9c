"""The arithmetic: a tile of rows against a block of keys, and the folding of partials."""

import math

from ....formats import PANEL
from ..paging import head_at
from ..rows import row_at
from ..simd import (
    F32,
    Ptr,
    Vec,
    absolute,
    cast,
    exp,
    fma,
    full,
    inline,
    iota,
    load,
    log,
    max_lanes,
    maximum,
    prefetch,
    routine,
    store,
    store_part,
    sum_lanes,
    tanh,
    where,
)
from .problem import BLOCK, KEYS_AT, NEXT_KEYS_AT, PEAK, VALUES, VALUES_AT, WEIGHT, Problem


@inline
def _accumulate(start: Vec, a: Ptr, a_stride: int, b: Ptr, b_stride: int, count: int, ahead: Ptr | None) -> Vec:
    """total[row, lane] += a[row, i] * b[i, lane] for each i in order. Fetches as much from `ahead` as it reads of b."""
    total = start
    for i in range(count):
        if ahead is not None:
            prefetch(ahead + i * PANEL)
        total = fma(load(a + i, 1, start.rows, a_stride), load(b + i * b_stride, PANEL), total)
    return total


@routine
def score(a: Problem, work: Ptr, offsets: Ptr, queries: Ptr, start: int, stop: int, in_place: bool) -> None:
    """Scores a tile against the panels that hold keys `start` to `stop` of the block.

    Reading the cache in place, this fetches the block's values, and `weigh` fetches the next block's keys.
    """
    rows = a.short if in_place else a.tall
    for panel in range(start // PANEL, (stop + PANEL - 1) // PANEL):
        total = full(0, F32, PANEL, rows)
        if in_place:
            keys, ahead = a.k.data + offsets[KEYS_AT + panel], a.v.data + offsets[VALUES_AT + panel]
            total = _accumulate(total, queries, a.k.size, keys, a.k.channel_stride, a.k.size, ahead)
        else:
            total = _accumulate(
                total, queries, a.k.size, work + a.at.keys + panel * a.k.size * PANEL, PANEL, a.k.size, None
            )
        store(work + a.at.scores + panel * PANEL, total, BLOCK)


@routine
def weigh(a: Problem, work: Ptr, offsets: Ptr, start: int, stop: int, in_place: bool) -> None:
    """Sums values `start` to `stop` under a tile's weights. No other slot is read, so unused ones may hold NaN."""
    rows = a.short if in_place else a.tall
    weights = work + a.at.scores
    for channel in range(0, a.v.size, PANEL):
        total = full(0, F32, PANEL, rows)
        if in_place:
            for panel in range(start // PANEL, (stop + PANEL - 1) // PANEL):
                first = max(start, panel * PANEL)
                values = a.v.data + offsets[VALUES_AT + panel] + (first - panel * PANEL) * a.v.token_stride + channel
                ahead = a.k.data + offsets[NEXT_KEYS_AT + panel] + channel * PANEL
                count = min(stop, (panel + 1) * PANEL) - first
                total = _accumulate(total, weights + first, BLOCK, values, a.v.token_stride, count, ahead)
        else:
            staged = work + a.at.values + channel * BLOCK + start * PANEL
            total = _accumulate(total, weights + start, BLOCK, staged, PANEL, stop - start, None)
        store(work + a.at.partials + VALUES + channel, total, a.partial_size)


@inline
def soften(a: Problem, scores: Ptr, start: int, stop: int, position: int, last: int, head: int, partial: Ptr) -> None:
    """Turns a row's scores into weights, in the panels of keys `start` to `stop`, and fills its partial's header.

    The query's `position` and the sequence's `last` key count from the start of the block.
    """
    begin, low, high = start // PANEL * PANEL, position - a.behind, min(position + a.beyond, last)
    peaks = full(-math.inf, F32, PANEL)
    for i in range(begin, stop, PANEL):
        s, keys = load(scores + i, PANEL), iota(PANEL) + i
        if a.softcap is not None:
            s = tanh(s / a.softcap) * a.softcap
        if a.slopes is not None:
            s -= absolute(cast(keys - position, F32)) * a.slopes[head]
        if i < low or i + PANEL - 1 > high:
            s = where((keys >= max(low, 0)) & (keys <= min(max(high, -1), BLOCK)), s, -math.inf)
        store(scores + i, s)
        peaks = maximum(s, peaks)
    peak = max_lanes(peaks)
    shift, total = where(peak > -math.inf, peak, 0.0), full(0, F32, PANEL)
    for i in range(begin, stop, PANEL):
        weights = exp(load(scores + i, PANEL) - shift)
        store(scores + i, weights)
        total += weights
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
    old, new = load(total + PEAK, 1), load(partial + PEAK, 1)
    lesser = exp(-absolute(new - old))
    keep, take = where(new > old, lesser, 1.0), where(new > old, 1.0, lesser)
    store(total + PEAK, maximum(new, old))
    store(total + WEIGHT, fma(load(total + WEIGHT, 1), keep, load(partial + WEIGHT, 1) * take))
    for i in range(VALUES, a.partial_size, PANEL):
        store(total + i, fma(load(total + i, PANEL), keep, load(partial + i, PANEL) * take))


@inline
def finish(a: Problem, total: Ptr, token: int, head: int) -> None:
    weight = load(total + WEIGHT, 1)
    inverse, out = where(weight == 0.0, 0.0, 1.0 / weight), head_at(a.out, token, head)
    for i in range(0, a.v.size, PANEL):
        store_part(out + i, load(total + VALUES + i, PANEL) * inverse, a.v.size - i)
    if a.lse is not None:
        store(row_at(a.lse, token) + head, log(weight) + total[PEAK])
