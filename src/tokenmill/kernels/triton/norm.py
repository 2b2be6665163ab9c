"""Normalisation. A program holds whole rows, so each value is read once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Norm, QuantizedRows
from .quantize import CodedRows, coded_rows, store_codes
from .runtime import Tiling, View, launch, load, store, tile_of, tiling, view


class Norming(NamedTuple):
    weight: View | None
    shift: View | None
    eps: float
    CENTERED: Any


def norming(norm: Norm | None) -> Norming | None:
    return norm and Norming(view(norm.weight), view(norm.shift), norm.eps, tl.constexpr(norm.centered))


@triton.jit
def normalized(h: tl.tensor, norm: Norming, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`columns` says which column each place of the tile holds. Past `width`, `h` and the result are zero."""
    inside = columns < width
    if norm.CENTERED:
        h = tl.where(inside, h - tl.sum(h, 1, keep_dims=True) / width, 0.0)
    h *= tl.rsqrt(tl.sum(h * h, 1, keep_dims=True) / width + norm.eps)
    if norm.weight is not None:
        h *= load(norm.weight, (columns,), inside)
    if norm.shift is not None:
        h += load(norm.shift, (columns,), inside)
    return tl.where(inside, h, 0.0)


@triton.jit
def _normalize(
    tiles: Tiling,
    x: View,
    width: tl.tensor,
    bias: View | None,
    residual: View | None,
    norm: Norming,
    smooth: View | None,
    sum_out: View | None,
    floats: View | None,
    codes: CodedRows | None,
) -> None:
    rows, columns, held, padded = tile_of(tiles, tl.program_id(0))
    inside = columns < width
    h = load(x, (rows, columns), held & inside)
    if bias is not None:
        h += load(bias, (columns,), inside)
    if residual is not None:
        h += load(residual, (rows, columns), held & inside)
    y = normalized(h, norm, columns, width)
    if smooth is not None:
        y *= load(smooth, (columns,), inside)
    tl.debug_barrier()  # the outputs may be the inputs
    if sum_out is not None:
        store(sum_out, (rows, columns), h, held & inside)
    if floats is not None:
        store(floats, (rows, columns), y, held & inside)
    if codes is not None:
        store_codes(codes, rows, columns, y, held & padded)


def normalize(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm: Norm,
    smooth: torch.Tensor | None,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    tiles = tiling(*(out.data if isinstance(out, QuantizedRows) else out).shape, whole_rows=True)
    inputs = view(x), x.shape[1], view(bias), view(residual), norming(norm), view(smooth)
    outputs = (view(out), None) if isinstance(out, torch.Tensor) and smooth is None else (None, coded_rows(out))
    launch(_normalize, tiles.grid, tiles, *inputs, view(sum_out), *outputs, warps=tiles.warps)
