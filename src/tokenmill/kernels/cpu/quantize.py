"""Quantising activations."""

from typing import NamedTuple

import torch

from ...formats import SPAN, QuantizedRows
from .rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from .runtime import Kernel
from .simd import (
    F32,
    I8,
    I32,
    Buffer,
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
    store_part,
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
def quantize_row(out: Quantized, row: int, values: Ptr, width: int) -> None:
    codes, statistics = row_at(out.codes, row), row_at(out.statistics, row)
    for group in range(out.groups):
        start = group * out.size
        peaks = full(0, I32, out.lanes)
        for i in range(start, start + out.size, out.lanes):
            peaks = maximum(peaks, magnitude_bits(load_part(values + i, out.lanes, width - i)))
        peak = bitcast(max_lanes(peaks), F32)
        inverse = where(peak > TINY, 127.0 / peak, 0.0)
        total = full(0, I32, out.lanes)
        for i in range(start, start + out.size, out.lanes):
            rounded = round_to_int(load_part(values + i, out.lanes, width - i) * inverse)
            store(codes + i, cast(rounded, I8))
            total += rounded
        scale, code_sum = peak / 127.0, cast(sum_lanes(total), F32)
        store(statistics + 3 * group, scale)
        store(statistics + 3 * group + 1, scale * code_sum)
        store(statistics + 3 * group + 2, code_sum)


class _Dynamic(NamedTuple):
    share: Share
    width: int
    x: Rows
    smooth: Buffer | None
    out: Quantized


@inline
def _scale_row(to: Ptr, source: Ptr, factors: Ptr, width: int) -> None:
    for i in range(0, width, WIDTH):
        left = width - i
        store_part(to + i, load_part(source + i, WIDTH, left) * load_part(factors + i, WIDTH, left), left)


@Kernel
def quantize_dynamic(a: _Dynamic, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        if a.smooth is None:
            quantize_row(a.out, row, row_at(a.x, row), a.width)
        else:
            _scale_row(view(scratch, F32), row_at(a.x, row), a.smooth, a.width)
            quantize_row(a.out, row, view(scratch, F32), a.width)


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, out: QuantizedRows) -> None:
    share, width = Share.of(*x.shape), x.shape[1]
    quantize_dynamic.launch(share.tasks, _Dynamic(share, width, rows_of(x), smooth, Quantized.of(out)), 4 * width)


class _Static(NamedTuple):
    share: Share
    width: int
    x: Rows
    scale: Buffer
    out: Rows


@Kernel
def quantize_static(a: _Static, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        _scale_row(row_at(a.out, row), row_at(a.x, row), a.scale, a.width)


def quantize(x: torch.Tensor, scale: torch.Tensor, out: torch.Tensor) -> None:
    share = Share.of(*x.shape)
    quantize_static.launch(share.tasks, _Static(share, x.shape[1], rows_of(x), scale, rows_of(out)))
