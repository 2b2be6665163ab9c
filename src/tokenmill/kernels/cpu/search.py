"""The search for the scales and minimums of K-quants. It gives the very bits of its reference.

A task takes 16 rows, a super-block at a time, and transposes it so that each row has a lane. No sum then crosses lanes.
"""

from typing import NamedTuple

import torch

from ...formats import PANEL, CodedMatrix
from .jit import Kernel
from .rows import Grid, Rows, row_at, rows_of, task_rows
from .simd import (
    F16,
    F32,
    I32,
    U8,
    Buffer,
    Const,
    Ptr,
    Vec,
    absolute,
    cast,
    full,
    inline,
    load,
    load_part,
    maximum,
    minimum,
    primitive,
    store,
    store_part,
    transpose,
    view,
    where,
)
from .simd.arithmetic import ROUNDING_BIAS

_BLOCK = 256  # inputs that are staged at once, which is a super-block in formats that have them
_HALF_OF_LEAST = 2.0**-25  # of float16's numbers: adding it makes a subnormal super-block scale round up


class _Search(NamedTuple):
    grid: Grid  # of panels
    rows: int
    width: int
    values: Rows
    importance: Buffer
    candidates: Buffer
    candidate_count: int
    scale_share: float
    minimum_share: float
    lowest: float  # code, less the zero point
    highest: float
    codes: Rows
    scales: Rows
    minimums: Rows | None
    group: Const
    has_block: bool
    has_minimum: bool


@primitive
def _nearest(x: Vec, low: float, high: float) -> Vec:
    return minimum(maximum(x, low), high) + ROUNDING_BIAS - ROUNDING_BIAS


@primitive
def _inverse(x: Vec) -> Vec:
    return where(x == 0.0, 0.0, 1.0 / x)


@primitive
def _as_half(x: Vec) -> Vec:
    return cast(cast(x, F16), F32)


@primitive
def _multiple(wanted: Vec, unit: Vec, has_block: bool, has_minimum: bool) -> Vec:
    """Returns the sub-scale that is nearest to `wanted`. Without super-blocks, `unit` is 1 and this is the scale."""
    if not has_block:
        return _as_half(wanted)
    return _nearest(wanted * _inverse(unit), *((0.0, 63.0) if has_minimum else (-127.0, 127.0)))


@primitive
def _error(x: Ptr, importance: Ptr, size: Const, scale: Vec, floor: Vec, lowest: float, highest: float) -> Vec:
    """Returns each row's sum of importance * error^2 over a group [size, PANEL], by a tree of neighbours."""
    inverse = _inverse(scale)

    def summed(start: int, count: int) -> Vec:
        if count > 1:
            return summed(start, count // 2) + summed(start + count // 2, count // 2)
        above = load(x + start * PANEL, PANEL) - floor
        error = _nearest(above * inverse, lowest, highest) * scale - above
        return error * error * load(importance + start, 1)

    return summed(0, size)


@inline
def _bounds(a: _Search, x: Ptr) -> tuple[Vec, Vec, Vec]:
    """Returns a group's lowest value or 0, its highest value, and its reach."""
    low = full(0.0, F32, PANEL)
    high = load(x, PANEL)
    for i in range(a.group):
        low = minimum(load(x + i * PANEL, PANEL), low)
        high = maximum(load(x + i * PANEL, PANEL), high)
    if a.has_minimum:
        return low, high, high - low
    return low, high, where(high > -low, high, low)


@inline
def _super_scales(a: _Search, columns: Ptr, count: int) -> tuple[Vec, Vec]:
    if not a.has_block:
        return full(1.0, F32, PANEL), full(1.0, F32, PANEL)
    widest = full(0.0, F32, PANEL)
    deepest = full(0.0, F32, PANEL)
    for start in range(0, count, a.group):
        low, _, reach = _bounds(a, columns + start * PANEL)
        widest = maximum(absolute(reach), widest)
        deepest = maximum(absolute(low), deepest)
    return _as_half(widest * a.scale_share + _HALF_OF_LEAST), -_as_half(deepest * a.minimum_share + _HALF_OF_LEAST)


@inline
def _best(a: _Search, x: Ptr, importance: Ptr, scale_unit: Vec, minimum_unit: Vec) -> tuple[Vec, Vec]:
    """Returns the sub-scales of one group's scale and minimum, in each row."""
    low, high, reach = _bounds(a, x)
    centre = (high + low) * 0.5
    least = full(3e38, F32, PANEL)
    best_scale = full(0.0, F32, PANEL)
    best_minimum = full(0.0, F32, PANEL)
    for candidate in range(a.candidate_count):
        sub_scale = _multiple(reach * load(a.candidates + 2 * candidate, 1), scale_unit, a.has_block, a.has_minimum)
        scale = sub_scale * scale_unit
        sub_minimum = full(0.0, F32, PANEL)
        if a.has_minimum:
            wanted = centre - scale * load(a.candidates + 2 * candidate + 1, 1)
            sub_minimum = _multiple(wanted, minimum_unit, a.has_block, a.has_minimum)
        error = _error(x, importance, a.group, scale, sub_minimum * minimum_unit, a.lowest, a.highest)
        best_scale = where(error < least, sub_scale, best_scale)
        best_minimum = where(error < least, sub_minimum, best_minimum)
        least = minimum(error, least)
    return best_scale, best_minimum


@inline
def _store_factors(a: _Search, out: Rows, row: int, group: int, factors: Ptr) -> None:
    if a.has_block:
        store(row_at(out, row) + 2 * group, load(factors, 1))
        store(row_at(out, row) + 2 * group + 1, load(factors + PANEL, 1))
    else:
        store(row_at(out, row) + group, load(factors + PANEL, 1))


@inline
def _store_group(a: _Search, row: int, column: int, x: Ptr, factors: Ptr) -> None:
    """Writes one row's group. `factors` has its two for the scale and its two for the minimum, PANEL apart."""
    scale = load(factors, 1) * load(factors + PANEL, 1)
    floor = load(factors + 2 * PANEL, 1) * load(factors + 3 * PANEL, 1)
    codes = _nearest((load(x, a.group) - floor) * _inverse(scale), a.lowest, a.highest) - a.lowest
    store_part(row_at(a.codes, row) + column, cast(cast(codes, I32), U8), a.width - column)
    _store_factors(a, a.scales, row, column // a.group, factors)
    if a.minimums is not None:
        _store_factors(a, a.minimums, row, column // a.group, factors + 2 * PANEL)


@inline
def _stage(a: _Search, first: int, start: int, rows: Ptr, columns: Ptr) -> None:
    """Copies a super-block to `rows` [PANEL, 256] and `columns` [256, PANEL]. The matrix's last row fills a panel."""
    for lane in range(PANEL):
        values = row_at(a.values, min(first + lane, a.rows - 1)) + start
        for i in range(0, _BLOCK, PANEL):
            store(rows + lane * _BLOCK + i, load_part(values + i, PANEL, a.width - start - i))
    for i in range(0, _BLOCK, PANEL):
        store(columns + i * PANEL, transpose(load(rows + i, PANEL, PANEL, _BLOCK)), PANEL)


@Kernel
def search_panels(a: _Search, task: int, scratch: Ptr) -> None:
    rows = view(scratch, F32)
    columns = rows + PANEL * _BLOCK
    factors = columns + PANEL * _BLOCK
    for panel in task_rows(a.grid, task):
        first = panel * PANEL
        for start in range(0, a.width, _BLOCK):
            count = min(_BLOCK, a.width - start)
            _stage(a, first, start, rows, columns)
            scale_unit, minimum_unit = _super_scales(a, columns, count)
            store(factors, scale_unit)
            store(factors + 2 * PANEL, minimum_unit)
            for i in range(0, count, a.group):
                found = _best(a, columns + i * PANEL, a.importance + start + i, scale_unit, minimum_unit)
                store(factors + PANEL, found[0])
                store(factors + 3 * PANEL, found[1])
                for lane in range(min(PANEL, a.rows - first)):
                    _store_group(a, first + lane, start + i, rows + lane * _BLOCK + i, factors + lane)


def search_codes(
    values: torch.Tensor,
    importance: torch.Tensor,
    candidates: torch.Tensor,
    scale_share: float,
    minimum_share: float,
    out: CodedMatrix,
) -> None:
    format = out.format
    assert isinstance(format.group, int)
    rows, width = out.shape
    grid = Grid.of(-(-rows // PANEL), PANEL * width)
    arguments = _Search(
        grid=grid,
        rows=rows,
        width=width,
        values=rows_of(values),
        importance=importance,
        candidates=candidates,
        candidate_count=len(candidates),
        scale_share=scale_share,
        minimum_share=minimum_share,
        lowest=float(-format.zero),
        highest=float((1 << format.bits) - 1 - format.zero),
        codes=rows_of(out.codes),
        scales=rows_of(out.scales),
        minimums=rows_of(out.minimums),
        group=format.group,
        has_block=bool(format.block),
        has_minimum=format.minimum,
    )
    search_panels.launch(grid.tasks, arguments, 4 * PANEL * (2 * _BLOCK + 4))
