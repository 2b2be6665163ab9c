"""Gathering rows of a plain or a packed matrix. A tied head thus serves as the embedding too."""

from typing import NamedTuple

import torch

from ...formats import PANEL, SPAN, PackedWeight, WeightFormat
from ...formats.weights import STEP
from .rows import Rows, Share, convert_row, row_at, rows_for, rows_of
from .runtime import Kernel
from .simd import F32, Buffer, Ptr, Vec, cast, inline, load, primitive, store_part
from .weights import LINE, Weight, group_size, load_codes


class _Gather(NamedTuple):
    share: Share
    width: int
    ids: Buffer
    plain: Rows | None
    packed: Weight | None
    out: Rows


@primitive
def _four_codes(span: Ptr, step: int, format: WeightFormat) -> Vec:
    return cast(load_codes(span, step, format.bits, 1), F32) - format.zero


@inline
def _unpack_row(out: Ptr, w: Weight, row: int, width: int) -> None:
    panel, lane = row // PANEL, row % PANEL
    lines = row_at(w.panels, panel)
    if w.format.bits == 0:
        for i in range(0, width, w.step):
            store_part(out + i, load(lines + i * PANEL + lane * w.step, w.step), width - i)
        return
    for i in range(0, width, STEP):
        group = (panel * w.groups + i // group_size(w)) * PANEL + lane
        codes = _four_codes(lines + i // SPAN * w.format.bits * LINE + lane * STEP, i % SPAN // STEP, w.format)
        values = codes * w.scales[group]
        if w.minimums is not None:
            values += w.minimums[group]
        store_part(out + i, values, width - i)


@Kernel
def gather_rows(a: _Gather, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        if a.packed is not None:
            _unpack_row(row_at(a.out, row), a.packed, a.ids[row], a.width)
        elif a.plain is not None:
            convert_row(row_at(a.out, row), row_at(a.plain, a.ids[row]), a.width)


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, out: torch.Tensor) -> None:
    share = Share.of(*out.shape)
    plain, packed = (None, Weight.of(weight)) if isinstance(weight, PackedWeight) else (rows_of(weight), None)
    gather_rows.launch(share.tasks, _Gather(share, out.shape[1], ids, plain, packed, rows_of(out)))
