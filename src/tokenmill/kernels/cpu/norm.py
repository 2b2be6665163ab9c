"""Residual add, layer or RMS norm, and quantisation in one pass over memory."""

from typing import Any, NamedTuple

import torch

from ...formats import Norm, QuantizedRows
from .jit import Kernel
from .quantize import Quantized, quantize_row
from .rows import WIDTH, Rows, Share, fetch_rows, row_at, row_if_any, rows_for, rows_of, upcoming_row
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


class Normalizer(NamedTuple):
    """`Norm` as a kernel sees it."""

    weight: Buffer | None
    shift: Buffer | None
    eps: float
    centered: bool


class _Norm(NamedTuple):
    share: Share
    width: int
    norm: Normalizer
    x: Rows
    bias: Buffer | None
    residual: Rows | None
    smooth: Buffer | None
    sum_out: Rows | None
    out: Rows | None
    quantized: Quantized | None


@inline
def _tally(norm: Normalizer, sums: Vec, h: Vec) -> Vec:
    return sums + h if norm.centered else fma(h, h, sums)


@inline
def _center(values: Ptr, width: int, mean: Vec) -> Vec:
    """Subtracts the mean and returns the sums of squares. Doing it in this order avoids cancellation."""
    squares = full(0, F32, WIDTH)
    for i in range(0, width, WIDTH):
        h = where(iota(WIDTH) < width - i, load(values + i, WIDTH) - mean, 0.0)
        store(values + i, h)
        squares = fma(h, h, squares)
    return squares


@inline
def _finish(
    norm: Normalizer, to: Ptr, values: Ptr, width: int, sums: Vec, smooth: Ptr | None, upcoming: Any, fetched: int
) -> None:
    squares = _center(values, width, sum_lanes(sums) / width) if norm.centered else sums
    factor = 1.0 / sqrt(sum_lanes(squares) / width + norm.eps)
    for i in range(0, width, WIDTH):
        fetch_rows(upcoming, fetched + (i >> 1), 1)
        y = load(values + i, WIDTH) * factor
        if norm.weight is not None:
            y *= load_part(norm.weight + i, WIDTH, width - i)
        if norm.shift is not None:
            y += load_part(norm.shift + i, WIDTH, width - i)
        if smooth is not None:
            y *= load_part(smooth + i, WIDTH, width - i)
        store_part(to + i, y, width - i)


@inline
def normalize_row(norm: Normalizer, values: Ptr, width: int) -> None:
    """In place, on float32 values that have a vector to spare."""
    sums = full(0, F32, WIDTH)
    for i in range(0, width, WIDTH):
        sums = _tally(norm, sums, load_part(values + i, WIDTH, width - i))
    _finish(norm, values, values, width, sums, None, (None,), 0)


@Kernel
def normalize_rows(a: _Norm, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    for row in rows_for(a.share, task):
        later = upcoming_row(a.share, row)
        sums = full(0, F32, WIDTH)
        written = row_if_any(a.sum_out, later), row_if_any(a.out, later)
        upcoming = row_at(a.x, later), row_if_any(a.residual, later), written[0], written[1]
        for i in range(0, a.width, WIDTH):
            if a.quantized is None:  # else two more passes follow, which fetch the second half
                fetch_rows(upcoming, i >> 1, 1)
            h = load_part(row_at(a.x, row) + i, WIDTH, a.width - i)
            if a.bias is not None:
                h += load_part(a.bias + i, WIDTH, a.width - i)
            if a.residual is not None:
                h += load_part(row_at(a.residual, row) + i, WIDTH, a.width - i)
            if a.sum_out is not None:
                store_part(row_at(a.sum_out, row) + i, h, a.width - i)
            store(values + i, h)
            sums = _tally(a.norm, sums, h)
        _finish(
            a.norm,
            values if a.out is None else row_at(a.out, row),
            values,
            a.width,
            sums,
            a.smooth,
            upcoming,
            a.width >> 1 if a.quantized is None else 0,
        )
        if a.quantized is not None:
            quantize_row(a.quantized, row, values, a.width, upcoming)


def normalize(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm: Norm,
    smooth: torch.Tensor | None,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    share = Share.of(*x.shape)
    width = x.shape[1]
    plain, quantized = (None, Quantized.of(out)) if isinstance(out, QuantizedRows) else (rows_of(out), None)
    inputs = rows_of(x), bias, rows_of(residual), smooth
    arguments = _Norm(share, width, Normalizer(*norm), *inputs, rows_of(sum_out), plain, quantized)
    normalize_rows.launch(share.tasks, arguments, 4 * (width + WIDTH))
