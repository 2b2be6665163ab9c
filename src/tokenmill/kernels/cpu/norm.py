"""Residual add, RMS norm and quantisation in one pass over memory."""

from typing import NamedTuple

import torch

from ...formats import QuantizedRows
from .quantize import Quantized, quantize_row
from .rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from .runtime import Kernel
from .simd import F32, Buffer, Ptr, fma, full, load, load_part, sqrt, store, store_part, sum_lanes, view


class _Norm(NamedTuple):
    share: Share
    width: int
    eps: float
    x: Rows
    residual: Rows | None
    weight: Buffer | None
    sum_out: Rows | None
    out: Rows | None
    quantized: Quantized | None


@Kernel
def normalize(a: _Norm, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    for row in rows_for(a.share, task):
        squares = full(0, F32, WIDTH)
        for i in range(0, a.width, WIDTH):
            h = load_part(row_at(a.x, row) + i, WIDTH, a.width - i)
            if a.residual is not None:
                h += load_part(row_at(a.residual, row) + i, WIDTH, a.width - i)
            if a.sum_out is not None:
                store_part(row_at(a.sum_out, row) + i, h, a.width - i)
            store(values + i, h)
            squares = fma(h, h, squares)
        factor = 1.0 / sqrt(sum_lanes(squares) / a.width + a.eps)
        for i in range(0, a.width, WIDTH):
            y = load(values + i, WIDTH) * factor
            if a.weight is not None:
                y *= load_part(a.weight + i, WIDTH, a.width - i)
            if a.out is not None:
                store_part(row_at(a.out, row) + i, y, a.width - i)
            else:
                store(values + i, y)
        if a.quantized is not None:
            quantize_row(a.quantized, row, values, a.width)


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    residual: torch.Tensor | None,
    eps: float,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    share, width = Share.of(*x.shape), x.shape[1]
    outputs = (None, Quantized.of(out)) if isinstance(out, QuantizedRows) else (rows_of(out), None)
    arguments = _Norm(share, width, eps, rows_of(x), rows_of(residual), weight, rows_of(sum_out), *outputs)
    normalize.launch(share.tasks, arguments, 4 * (width + WIDTH))
