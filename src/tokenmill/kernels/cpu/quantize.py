"""Quantises activations, with static scales or with dynamic ones for each token or group."""

from typing import Any, NamedTuple

import torch

from ...formats import SPAN, QuantizedRows, Routing
from .jit import Kernel
from .rows import (
    WIDTH,
    Grid,
    Route,
    Rows,
    expert_of,
    per_expert_rows,
    prefetch_rows,
    row_at,
    row_to_prefetch,
    rows_of,
    source_of,
    sweep_lanes,
    task_rows,
)
from .simd import (
    F32,
    I8,
    I32,
    Const,
    Ptr,
    Vec,
    bitcast,
    cast,
    full,
    inline,
    load_part,
    max_lanes,
    maximum,
    primitive,
    round_to_int,
    store,
    store_ahead,
    sum_lanes,
    view,
    where,
)

TINY = 1e-35  # a group whose values are all below this is quantised to zeros: its scale would have no finite inverse


class Quantized(NamedTuple):
    """The kernel's view of `QuantizedRows`."""

    codes: Rows
    statistics: Rows
    groups: int
    group_size: int
    lanes: Const

    @classmethod
    def of(cls, x: QuantizedRows) -> "Quantized":
        group_size = x.group_size
        return cls(
            codes=rows_of(x.data),
            statistics=rows_of(x.statistics),
            groups=x.statistics.shape[1],
            group_size=group_size,
            lanes=min(group_size, SPAN),
        )


@primitive
def magnitude_bits(x: Vec) -> Vec:
    """Returns the bits of |x| as integers. They order as the floats do, with NaN on top, so a maximum keeps it."""
    return bitcast(x, I32) & 0x7FFFFFFF


@inline
def store_statistics(at: Ptr, scale: Vec, code_sums: Vec) -> None:
    code_sum = cast(sum_lanes(code_sums), F32)
    store(at, scale)
    store(at + 1, scale * code_sum)
    store(at + 2, code_sum)


@inline
def quantize_row(out: Quantized, row: int, values: Ptr, width: int, upcoming: Any) -> None:
    """Quantises a row to int8 with an absmax scale for each group, and prefetches the second half of `upcoming`."""
    codes = row_at(out.codes, row)
    statistics = row_at(out.statistics, row)
    for group in range(out.groups):
        start = group * out.group_size
        maxima = full(0, I32, out.lanes)
        for i in range(start, start + out.group_size, out.lanes):
            prefetch_rows(upcoming, width // 2 + (i >> 2), 1)
            maxima = maximum(maxima, magnitude_bits(load_part(values + i, out.lanes, width - i)))
        amax = bitcast(max_lanes(maxima), F32)
        inverse = where(amax > TINY, 127.0 / amax, 0.0)
        total = full(0, I32, out.lanes)
        for i in range(start, start + out.group_size, out.lanes):
            rounded = round_to_int(load_part(values + i, out.lanes, width - i) * inverse)
            prefetch_rows(upcoming, width - width // 4 + (i >> 2), 1)
            store_ahead(codes + i, cast(rounded, I8), out.lanes)
            total += rounded
        store_statistics(statistics + 3 * group, amax / 127.0, total)


class _Rows(NamedTuple):
    grid: Grid
    width: int
    route: Route
    x: Rows
    factors: Rows | None
    static: Rows | None
    dynamic: Quantized | None


@Kernel
def quantize_each_row(a: _Rows, task: int, scratch: Ptr) -> None:
    lanes = sweep_lanes()
    for row in task_rows(a.grid, task):
        expert = expert_of(a.route, row)
        if expert < 0:
            continue
        x = row_at(a.x, source_of(a.route, row))
        values = view(scratch, F32)
        upcoming = (row_at(a.x, source_of(a.route, row_to_prefetch(a.grid, row))),)
        for i in range(0, a.width, lanes):
            y = load_part(x + i, lanes, a.width - i)
            left = a.width - i
            if a.factors is not None:
                y *= load_part(row_at(a.factors, expert) + i, lanes, left)
            if a.static is None:
                prefetch_rows(upcoming, i >> 1, lanes // 2)
                store(values + i, y)
            else:
                prefetch_rows(upcoming, i, lanes)
                store_ahead(row_at(a.static, row) + i, y, left)
        if a.dynamic is not None:
            quantize_row(a.dynamic, row, values, a.width, upcoming)


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, routing: Routing, out: QuantizedRows) -> None:
    grid = Grid.of(out.data.shape[0], x.shape[1])
    width = x.shape[1]
    arguments = _Rows(
        grid=grid,
        width=width,
        route=Route.of(routing),
        x=rows_of(x),
        factors=per_expert_rows(smooth),
        static=None,
        dynamic=Quantized.of(out),
    )
    quantize_each_row.launch(grid.tasks, arguments, 4 * (width + 4 * WIDTH))


def quantize(x: torch.Tensor, scale: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    grid = Grid.of(*out.shape)
    arguments = _Rows(
        grid=grid,
        width=x.shape[1],
        route=Route.of(routing),
        x=rows_of(x),
        factors=per_expert_rows(scale),
        static=rows_of(out),
        dynamic=None,
    )
    quantize_each_row.launch(grid.tasks, arguments)
