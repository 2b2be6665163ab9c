"""Fused residual add, RMSNorm or LayerNorm, and quantisation, in one pass over memory."""

from typing import Any, NamedTuple

import torch

from ...formats import Norm, QuantizedRows
from .jit import Kernel
from .quantize import Quantized, quantize_row
from .rows import WIDTH, Grid, Rows, prefetch_rows, row_at, row_if_any, row_to_prefetch, rows_of, task_rows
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
    """The kernel's view of a `Norm`."""

    weight: Buffer | None
    shift: Buffer | None
    eps: float
    centered: bool

    @classmethod
    def of(cls, norm: Norm) -> "Normalizer":
        return cls(weight=norm.weight, shift=norm.shift, eps=norm.eps, centered=norm.centered)


class _Norm(NamedTuple):
    grid: Grid
    width: int
    norm: Normalizer
    x: Rows
    bias: Buffer | None
    residual: Rows | None
    mean_square: Rows | None
    smooth: Buffer | None
    sum_out: Rows | None
    out: Rows | None
    quantized: Quantized | None


@inline
def _accumulate(norm: Normalizer, sums: Vec, h: Vec) -> Vec:
    """Adds `h` to the running sums for LayerNorm's mean, or its square for RMSNorm."""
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
def _variance(norm: Normalizer, values: Ptr, width: int, sums: Vec) -> Vec:
    """Returns the mean square of the row. LayerNorm first centres the `values`, in place."""
    squares = _center(values, width, sum_lanes(sums) / width) if norm.centered else sums
    return sum_lanes(squares) / width


@inline
def _scale_and_store(
    norm: Normalizer,
    to: Ptr,
    values: Ptr,
    width: int,
    variance: Vec,
    smooth: Ptr | None,
    upcoming: Any,
    prefetched: int,
) -> None:
    rstd = 1.0 / sqrt(variance + norm.eps)
    for i in range(0, width, WIDTH):
        prefetch_rows(upcoming, prefetched + (i >> 1), 1)
        y = load(values + i, WIDTH) * rstd
        if norm.weight is not None:
            y *= load_part(norm.weight + i, WIDTH, width - i)
        if norm.shift is not None:
            y += load_part(norm.shift + i, WIDTH, width - i)
        if smooth is not None:
            y *= load_part(smooth + i, WIDTH, width - i)
        store_part(to + i, y, width - i)


@inline
def normalize_row(norm: Normalizer, values: Ptr, width: int) -> None:
    """Normalises float32 `values` in place. They must have a vector to spare."""
    sums = full(0, F32, WIDTH)
    for i in range(0, width, WIDTH):
        sums = _accumulate(norm, sums, load_part(values + i, WIDTH, width - i))
    _scale_and_store(norm, values, values, width, _variance(norm, values, width, sums), None, (None,), 0)


@Kernel
def normalize_rows(a: _Norm, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    for row in task_rows(a.grid, task):
        later = row_to_prefetch(a.grid, row)
        sums = full(0, F32, WIDTH)
        written = row_if_any(a.sum_out, later), row_if_any(a.out, later)
        upcoming = row_at(a.x, later), row_if_any(a.residual, later), written[0], written[1]
        for i in range(0, a.width, WIDTH):
            if a.quantized is None:  # else two more passes follow, which prefetch the second half
                prefetch_rows(upcoming, i >> 1, 1)
            h = load_part(row_at(a.x, row) + i, WIDTH, a.width - i)
            if a.bias is not None:
                h += load_part(a.bias + i, WIDTH, a.width - i)
            if a.residual is not None:
                h += load_part(row_at(a.residual, row) + i, WIDTH, a.width - i)
            if a.sum_out is not None:
                store_part(row_at(a.sum_out, row) + i, h, a.width - i)
            store(values + i, h)
            sums = _accumulate(a.norm, sums, h)
        _scale_and_store(
            a.norm,
            values if a.out is None else row_at(a.out, row),
            values,
            a.width,
            _variance(a.norm, values, a.width, sums) if a.mean_square is None else load(row_at(a.mean_square, row), 1),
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
    mean_square: torch.Tensor | None,
    smooth: torch.Tensor | None,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    grid = Grid.of(*x.shape)
    width = x.shape[1]
    arguments = _Norm(
        grid=grid,
        width=width,
        norm=Normalizer.of(norm),
        x=rows_of(x),
        bias=bias,
        residual=rows_of(residual),
        mean_square=rows_of(mean_square),
        smooth=smooth,
        sum_out=rows_of(sum_out),
        out=None if isinstance(out, QuantizedRows) else rows_of(out),
        quantized=Quantized.of(out) if isinstance(out, QuantizedRows) else None,
    )
    normalize_rows.launch(grid.tasks, arguments, 4 * (width + WIDTH))
