"""Moving rows between tensors."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import Tiling, View, fetch, launch, load, store, tile_of, tiling, view

_AS_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Chosen(NamedTuple):
    """Row numbers [outer, inner, moved], which repeat along the first two dimensions."""

    rows: View
    outer: int
    inner: int


@triton.jit
def _row(chosen: _Chosen | None, i: tl.tensor, j: tl.tensor, row: tl.tensor, held: tl.tensor) -> tl.tensor:
    if chosen is not None:
        row = fetch(chosen.rows, (i % chosen.outer, j % chosen.inner, row), held).to(tl.int64)
    return row


@triton.jit
def _move_rows(
    tiles: Tiling,
    inner: tl.tensor,
    moved: tl.tensor,
    source: View,
    source_rows: _Chosen | None,
    target: View,
    target_rows: _Chosen | None,
    ADD: tl.constexpr,
) -> None:
    each, columns, held, inside = tile_of(tiles, tl.program_id(0))
    i = each // moved // inner
    j = each // moved % inner
    row = each % moved
    values = fetch(source, (i, j, _row(source_rows, i, j, row, held), columns), held & inside)
    place = i, j, _row(target_rows, i, j, row, held), columns
    if ADD:
        values = values.to(tl.float32) + load(target, place, held & inside)
    store(target, place, values, held & inside)


def move_rows(
    source: torch.Tensor,
    source_rows: torch.Tensor | None,
    target_rows: torch.Tensor | None,
    add: bool,
    target: torch.Tensor,
) -> None:
    outer, inner, moved, width = (source if source_rows is None else target).shape
    if not (source.numel() and target.numel()):
        return
    if source.dtype == target.dtype and not add:
        source, target = (x.detach().view(_AS_BITS[x.element_size()]) for x in (source, target))
    taken, given = (None if x is None else _Chosen(view(x), *x.shape[:2]) for x in (source_rows, target_rows))
    tiles = tiling(outer * inner * moved, width)
    launch(_move_rows, tiles.grid, tiles, inner, moved, view(source), taken, view(target), given, add)
