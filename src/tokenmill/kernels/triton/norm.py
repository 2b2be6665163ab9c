"""Fused residual add, RMSNorm or LayerNorm, and quantisation. A program holds whole rows, so it reads them once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Norm, QuantizedRows
from .quantize import CodedRows, coded_rows, store_codes
from .runtime import Tiling, View, launch, load, store, tile_of, tiling, view


class Normalizer(NamedTuple):
    weight: View | None
    shift: View | None
    eps: float
    CENTERED: Any


def normalizer_of(norm: Norm | None) -> Normalizer | None:
    return norm and Normalizer(
        weight=view(norm.weight), shift=view(norm.shift), eps=norm.eps, CENTERED=tl.constexpr(norm.centered)
    )


@triton.jit
def _scaled(h: tl.tensor, variance: tl.tensor, norm: Normalizer, columns: tl.tensor, col_mask: tl.tensor) -> tl.tensor:
    h *= tl.rsqrt(variance + norm.eps)
    if norm.weight is not None:
        h *= load(norm.weight, (columns,), col_mask)
    if norm.shift is not None:
        h += load(norm.shift, (columns,), col_mask)
    return tl.where(col_mask, h, 0.0)


@triton.jit
def normalized(h: tl.tensor, norm: Normalizer, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Returns the RMSNorm or LayerNorm of each row of a tile.

    `columns` says which column each place of the tile holds. Past `width`, `h` and the result are zero.
    """
    col_mask = columns < width
    if norm.CENTERED:
        h = tl.where(col_mask, h - tl.sum(h, 1, keep_dims=True) / width, 0.0)
    return _scaled(h, tl.sum(h * h, 1, keep_dims=True) / width, norm, columns, col_mask)


@triton.jit
def _normalize(
    tiles: Tiling,
    x: View,
    width: tl.tensor,
    bias: View | None,
    residual: View | None,
    norm: Normalizer,
    mean_square: View | None,
    smooth: View | None,
    sum_out: View | None,
    floats: View | None,
    codes: CodedRows | None,
) -> None:
    rows, columns, row_mask, padded = tile_of(tiles, tl.program_id(0))
    col_mask = columns < width
    h = load(x, (rows, columns), row_mask & col_mask)
    if bias is not None:
        h += load(bias, (columns,), col_mask)
    if residual is not None:
        h += load(residual, (rows, columns), row_mask & col_mask)
    if mean_square is None:
        y = normalized(h, norm, columns, width)
    else:
        y = _scaled(h, load(mean_square, (rows, 0), row_mask), norm, columns, col_mask)
    if smooth is not None:
        y *= load(smooth, (columns,), col_mask)
    tl.debug_barrier()  # the outputs may be the inputs
    if sum_out is not None:
        store(sum_out, (rows, columns), h, row_mask & col_mask)
    if floats is not None:
        store(floats, (rows, columns), y, row_mask & col_mask)
    if codes is not None:
        store_codes(codes, rows, columns, y, row_mask & padded)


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
    tiles = tiling(*(out.data if isinstance(out, QuantizedRows) else out).shape, whole_rows=True)
    inputs = view(x), x.shape[1], view(bias), view(residual), normalizer_of(norm), view(mean_square), view(smooth)
    outputs = (view(out), None) if isinstance(out, torch.Tensor) and smooth is None else (None, coded_rows(out))
    launch(_normalize, tiles.grid, tiles, *inputs, view(sum_out), *outputs, warps=tiles.warps)
