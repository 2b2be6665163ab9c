"""Quantising activations."""

from typing import Any, NamedTuple

import torch

from ...formats import SPAN, QuantizedRows, Routing
from .jit import Kernel
from .rows import (
    WIDTH,
    Route,
    Rows,
    Share,
    expert_of,
    fetch_rows,
    row_at,
    rows_for,
    rows_of,
    source_of,
    sweep_lanes,
    table_of,
    upcoming_row,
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
    """`QuantizedRows` as a kernel sees it."""

    codes: Rows
    statistics: Rows
    groups: int
    size: int
    lanes: Const

    @classmethod
    def of(cls, x: QuantizedRows) -> "Quantized":
        size = x.group_size
        return cls(rows_of(x.data), rows_of(x.statistics), x.statistics.shape[1], size, min(size, SPAN))


@primitive
def magnitude_bits(x: Vec) -> Vec:
    """|x| as integers. They order as the floats do, with NaN on top, so a maximum does not lose it."""
    return bitcast(x, I32) & 0x7FFFFFFF


@inline
def store_statistics(at: Ptr, scale: Vec, code_sums: Vec) -> None:
    code_sum = cast(sum_lanes(code_sums), F32)
    store(at, scale)
    store(at + 1, scale * code_sum)
    store(at + 2, code_sum)


@inline
def quantize_row(out: Quantized, row: int, values: Ptr, width: int, upcoming: Any) -> None:
    """Fetches the second half of the `upcoming` rows."""
    codes = row_at(out.codes, row)
    statistics = row_at(out.statistics, row)
    for group in range(out.groups):
        start = group * out.size
        peaks = full(0, I32, out.lanes)
        for i in range(start, start + out.size, out.lanes):
            fetch_rows(upcoming, width // 2 + (i >> 2), 1)
            peaks = maximum(peaks, magnitude_bits(load_part(values + i, out.lanes, width - i)))
        peak = bitcast(max_lanes(peaks), F32)
        inverse = where(peak > TINY, 127.0 / peak, 0.0)
        total = full(0, I32, out.lanes)
        for i in range(start, start + out.size, out.lanes):
            rounded = round_to_int(load_part(values + i, out.lanes, width - i) * inverse)
            fetch_rows(upcoming, width - width // 4 + (i >> 2), 1)
            store_ahead(codes + i, cast(rounded, I8), out.lanes)
            total += rounded
        store_statistics(statistics + 3 * group, peak / 127.0, total)


class _Rows(NamedTuple):
    share: Share
    width: int
    route: Route
    x: Rows
    factors: Rows | None
    static: Rows | None
    dynamic: Quantized | None


@Kernel
def quantize_each_row(a: _Rows, task: int, scratch: Ptr) -> None:
    lanes = sweep_lanes()
    for row in rows_for(a.share, task):
        expert = expert_of(a.route, row)
        if expert < 0:
            continue
        x = row_at(a.x, source_of(a.route, row))
        values = view(scratch, F32)
        upcoming = (row_at(a.x, source_of(a.route, upcoming_row(a.share, row))),)
        for i in range(0, a.width, lanes):
            y = load_part(x + i, lanes, a.width - i)
            left = a.width - i
            if a.factors is not None:
                y *= load_part(row_at(a.factors, expert) + i, lanes, left)
            if a.static is None:
                fetch_rows(upcoming, i >> 1, lanes // 2)
                store(values + i, y)
            else:
                fetch_rows(upcoming, i, lanes)
                store_ahead(row_at(a.static, row) + i, y, left)
        if a.dynamic is not None:
            quantize_row(a.dynamic, row, values, a.width, upcoming)


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, routing: Routing, out: QuantizedRows) -> None:
    share = Share.of(out.data.shape[0], x.shape[1])
    width = x.shape[1]
    arguments = _Rows(share, width, Route.of(routing), rows_of(x), table_of(smooth), None, Quantized.of(out))
    quantize_each_row.launch(share.tasks, arguments, 4 * (width + 4 * WIDTH))


def quantize(x: torch.Tensor, scale: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    share = Share.of(*out.shape)
    arguments = _Rows(share, x.shape[1], Route.of(routing), rows_of(x), table_of(scale), rows_of(out), None)
    quantize_each_row.launch(share.tasks, arguments)
