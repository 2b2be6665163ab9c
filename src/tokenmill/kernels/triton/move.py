"""Moves rows between tensors: gather, scatter, and adding into a view."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import Tiling, View, count_of, launch, load, load_raw, store, tile_of, tiling, varying, view

_AS_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Index(NamedTuple):
    """Row numbers [outer, inner, moved], which repeat along the first two dimensions."""

    rows: View
    outer: int
    inner: int


@triton.jit
def _row(index: _Index | None, i: tl.tensor, j: tl.tensor, row: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    if index is not None:
        row = load_raw(index.rows, (i % count_of(index.outer), j % count_of(index.inner), row), row_mask).to(tl.int64)
    return row


@triton.jit
def _move_rows(
    tiles: Tiling,
    inner: tl.tensor,
    moved: tl.tensor,
    source: View,
    source_rows: _Index | None,
    target: View,
    target_rows: _Index | None,
    ADD: tl.constexpr,
) -> None:
    each, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    inner = count_of(inner)
    moved = count_of(moved)
    i = each // moved // inner
    j = each // moved % inner
    row = each % moved
    values = load_raw(source, (i, j, _row(source_rows, i, j, row, row_mask), columns), row_mask & col_mask)
    place = i, j, _row(target_rows, i, j, row, row_mask), columns
    if ADD:
        values = values.to(tl.float32) + load(target, place, row_mask & col_mask)
    store(target, place, values, row_mask & col_mask)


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
    taken, given = (
        None if x is None else _Index(view(x), *map(varying, x.shape[:2])) for x in (source_rows, target_rows)
    )
    tiles = tiling(outer * inner * moved, width)
    launch(_move_rows, tiles.grid, tiles, varying(inner), varying(moved), view(source), taken, view(target), given, add)
