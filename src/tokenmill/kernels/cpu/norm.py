"""Residual add, layer or RMS norm, and quantisation in one pass over memory."""

from typing import NamedTuple

import torch

from ...formats import QuantizedRows
from .quantize import Quantized, quantize_row
from .rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from .runtime import Kernel
from .simd import (
    F32,
    Buffer,
    Ptr,
    Vec,
    fma,
    full,
    inline,
    iota,
    load,
    load_part,
    sqrt,
    store,
    store_part,
    sum_lanes,
    view,
    where,
)


class _Norm(NamedTuple):
    share: Share
    width: int
    eps: float
    centered: bool
    x: Rows
    bias: Buffer | None
    residual: Rows | None
    weight: Buffer | None
    shift: Buffer | None
    smooth: Buffer | None
    sum_out: Rows | None
    out: Rows | None
    quantized: Quantized | None


@inline
def _center(values: Ptr, width: int, mean: Vec) -> Vec:
    """Subtracts the mean and returns the sums of squares. Doing it in this order avoids cancellation."""
    squares = full(0, F32, WIDTH)
    for i in range(0, width, WIDTH):
        h = where(iota(WIDTH) < width - i, load(values + i, WIDTH) - mean, 0.0)
        store(values + i, h)
        squares = fma(h, h, squares)
    return squares


@Kernel
def normalize_rows(a: _Norm, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    for row in rows_for(a.share, task):
        sums = full(0, F32, WIDTH)
        for i in range(0, a.width, WIDTH):
            h = load_part(row_at(a.x, row) + i, WIDTH, a.width - i)
            if a.bias is not None:
                h += load_part(a.bias + i, WIDTH, a.width - i)
            if a.residual is not None:
                h += load_part(row_at(a.residual, row) + i, WIDTH, a.width - i)
            if a.sum_out is not None:
                store_part(row_at(a.sum_out, row) + i, h, a.width - i)
            store(values + i, h)
            sums = sums + h if a.centered else fma(h, h, sums)
        squares = _center(values, a.width, sum_lanes(sums) / a.width) if a.centered else sums
        factor = 1.0 / sqrt(sum_lanes(squares) / a.width + a.eps)
        for i in range(0, a.width, WIDTH):
            y = load(values + i, WIDTH) * factor
            if a.weight is not None:
                y *= load_part(a.weight + i, WIDTH, a.width - i)
            if a.shift is not None:
                y += load_part(a.shift + i, WIDTH, a.width - i)
            if a.smooth is not None:
                y *= load_part(a.smooth + i, WIDTH, a.width - i)
            if a.out is not None:
                store_part(row_at(a.out, row) + i, y, a.width - i)
            else:
                store(values + i, y)
        if a.quantized is not None:
            quantize_row(a.quantized, row, values, a.width)


def normalize(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    shift: torch.Tensor | None,
    smooth: torch.Tensor | None,
    eps: float,
    centered: bool,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    share, width = Share.of(*x.shape), x.shape[1]
    plain, quantized = (None, Quantized.of(out)) if isinstance(out, QuantizedRows) else (rows_of(out), None)
    inputs = rows_of(x), bias, rows_of(residual), weight, shift, smooth
    arguments = _Norm(share, width, eps, centered, *inputs, rows_of(sum_out), plain, quantized)
    normalize_rows.launch(share.tasks, arguments, 4 * (width + WIDTH))
