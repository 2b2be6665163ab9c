"""Embedding lookup in a plain or a packed matrix, so that a tied LM head also serves as the embedding."""

from typing import NamedTuple

import torch

from ...formats import PANEL, SPAN, PackedWeight, WeightFormat
from ...formats.codec import STEP
from .jit import Kernel
from .matmul.decoding import LINE, load_levels, load_scales
from .matmul.weights import Weight, group_size
from .rows import WIDTH, Grid, Rows, is_huge, move_row, row_at, row_to_prefetch, rows_of, task_rows
from .simd import F8, F32, Buffer, Ptr, Vec, bitcast, cast, full, inline, load, primitive, store_part


class _Gather(NamedTuple):
    grid: Grid
    width: int
    ids: Buffer
    first_id: int | None
    vocab_size: int  # rows of the matrix, which may be a shard that starts at `first_id`
    plain: Rows | None
    packed: Weight | None
    out: Rows
    huge: int


@primitive
def _four_codes(span: Ptr, step: int, format: WeightFormat) -> Vec:
    codes = load_levels(span, step, format, 1)
    return cast(bitcast(codes, F8) if format.floating else codes, F32) - format.zero


@inline
def _unpack_row(out: Ptr, w: Weight, row: int, width: int) -> None:
    panel = row // PANEL
    lane = row % PANEL
    lines = row_at(w.panels, panel)
    if w.format.bits == 0:
        for i in range(0, width, w.step):
            store_part(out + i, load(lines + i * PANEL + lane * w.step, w.step), width - i)
        return
    for i in range(0, width, STEP):
        at = panel * w.scales_stride
        group = i // group_size(w)
        codes = _four_codes(lines + i // SPAN * w.format.bits * LINE + lane * STEP, i % SPAN // STEP, w.format)
        values = codes * load_scales(w.scales + at, group, w.format, lane, 1)
        if w.minimums is not None:
            values += load_scales(w.minimums + at, group, w.format, lane, 1)
        store_part(out + i, values, width - i)


@inline
def _index_of(a: _Gather, row: int) -> int:
    return a.ids[row] if a.first_id is None else a.ids[row] - a.first_id  # type: ignore[no-any-return]


@Kernel
def gather_rows(a: _Gather, task: int, scratch: Ptr) -> None:
    for row in task_rows(a.grid, task):
        out = row_at(a.out, row)
        index = _index_of(a, row)
        if a.first_id is not None and not (a.ids[row] >= a.first_id and index < a.vocab_size):
            for i in range(0, a.width, WIDTH):
                store_part(out + i, full(0, F32, WIDTH), a.width - i)
        elif a.packed is not None:
            _unpack_row(out, a.packed, index, a.width)
        elif a.plain is not None:
            later = row_to_prefetch(a.grid, row)
            upcoming = row_at(a.out, later), row_at(a.plain, _index_of(a, later))
            move_row(out, row_at(a.plain, index), a.width, upcoming, a.huge)


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None, out: torch.Tensor) -> None:
    grid = Grid.of(*out.shape)
    arguments = _Gather(
        grid=grid,
        width=out.shape[1],
        ids=ids,
        first_id=first_id,
        vocab_size=weight.shape[0],
        plain=None if isinstance(weight, PackedWeight) else rows_of(weight),
        packed=Weight.of(weight) if isinstance(weight, PackedWeight) else None,
        out=rows_of(out),
        huge=is_huge(out.nbytes),
    )
    gather_rows.launch(grid.tasks, arguments)
