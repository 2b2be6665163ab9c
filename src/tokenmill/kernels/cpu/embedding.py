"""Gathering rows of a plain or a packed matrix. A tied head thus serves as the embedding too."""

from typing import NamedTuple

import torch

from ...formats import PANEL, SPAN, PackedWeight, WeightFormat
from ...formats.weights import STEP
from .jit import Kernel
from .matmul.weights import LINE, Weight, group_size, load_codes, load_scales
from .rows import WIDTH, Rows, Share, is_huge, move_row, row_at, rows_for, rows_of, upcoming_row
from .simd import F8, F32, Buffer, Ptr, Vec, bitcast, cast, full, inline, load, primitive, store_part


class _Gather(NamedTuple):
    share: Share
    width: int
    ids: Buffer
    first_id: int | None
    held: int  # rows of the matrix
    plain: Rows | None
    packed: Weight | None
    out: Rows
    huge: int


@primitive
def _four_codes(span: Ptr, step: int, format: WeightFormat) -> Vec:
    codes = load_codes(span, step, format.bits, 1)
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
    for row in rows_for(a.share, task):
        out = row_at(a.out, row)
        index = _index_of(a, row)
        if a.first_id is not None and not (a.ids[row] >= a.first_id and index < a.held):
            for i in range(0, a.width, WIDTH):
                store_part(out + i, full(0, F32, WIDTH), a.width - i)
        elif a.packed is not None:
            _unpack_row(out, a.packed, index, a.width)
        elif a.plain is not None:
            later = upcoming_row(a.share, row)
            upcoming = row_at(a.out, later), row_at(a.plain, _index_of(a, later))
            move_row(out, row_at(a.plain, index), a.width, upcoming, a.huge)


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None, out: torch.Tensor) -> None:
    share = Share.of(*out.shape)
    plain, packed = (None, Weight.of(weight)) if isinstance(weight, PackedWeight) else (rows_of(weight), None)
    arguments = _Gather(
        share, out.shape[1], ids, first_id, weight.shape[0], plain, packed, rows_of(out), is_huge(out.nbytes)
    )
    gather_rows.launch(share.tasks, arguments)
