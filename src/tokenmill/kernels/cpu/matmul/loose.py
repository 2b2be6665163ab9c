"""Weights that were never packed: rows one after another, as a checkpoint or a caller holds them.

A product stages each panel in the packed layout as it reaches it, so it reads such a weight once, and only the experts
that have rows. Every format's line holds 32 bits of each row, so staging is always a transposition of 32-bit words.
"""

from typing import Any, NamedTuple

import torch

from ....formats import PANEL, PackedWeight, QuantizedTensor, WeightFormat
from ....formats.activations import grouping
from ....formats.quantized import broadcast_strides, scaled_by_row
from ....formats.weights import format_of
from ....runtime.memory import round_up
from ..jit import Kernel
from ..rows import Share, row_at, rows_for
from ..simd import (
    BF16,
    F16,
    F32,
    U8,
    U16,
    U32,
    Buffer,
    Const,
    DType,
    Ptr,
    Vec,
    bitcast,
    cast,
    copy,
    full,
    inline,
    join_rows,
    load,
    load_part,
    prefetch,
    primitive,
    register_lanes,
    routine,
    store,
    transpose,
    view,
    where,
)
from .tiles import Panel
from .weights import Weight, steps_of


class _Matrices(NamedTuple):
    """[experts, rows, columns]"""

    data: Buffer
    expert_stride: int
    row_stride: int
    column_stride: int
    columns: int


class Loose(NamedTuple):
    values: _Matrices
    scales: _Matrices | None
    rows: int
    per_word: Const  # stored elements that become 32 bits of a line
    transposed: bool  # neighbouring rows, and not inputs, are adjacent in memory
    lines: int  # of a staged panel, with room for the last square to overshoot


def _matrices(x: torch.Tensor) -> _Matrices:
    *expert_stride, row_stride, column_stride = broadcast_strides(x)
    return _Matrices(x, sum(expert_stride), row_stride, column_stride, x.shape[-1])


def describe(weight: torch.Tensor | QuantizedTensor) -> tuple[Weight, Loose]:
    """For [rows, width] or [experts, rows, width]. float16 is staged as float32."""
    format = format_of(weight)
    *_, rows, width = weight.shape
    if isinstance(weight, torch.Tensor):
        format = format if format.inputs_per_line == 2 else WeightFormat(torch.float32)
        depth = round_up(width, format.inputs_per_line)
        groups = 0
        per_word = format.inputs_per_line
        values = _matrices(weight)
        scales = None
        lines = depth // per_word
    else:
        depth, size = grouping(width, format.group or "row")
        groups = depth // size
        per_word = 4
        lines = depth * format.bits // 32
        values = _matrices(weight.codes)
        scales = _matrices(scaled_by_row(weight).scales)
    loose = Loose(values, scales, rows, per_word, values.column_stride > 1, round_up(lines, PANEL))
    return Weight(None, None, None, depth, groups, groups * PANEL, *steps_of(format)), loose


def stage_floats(w: Weight, loose: Loose) -> int:
    """Lines, then the scales, in whose place a square at the edge is put together first."""
    return (loose.lines + max(w.groups, PANEL)) * PANEL


@primitive
def _words(at: Ptr, per_word: int, count: Any = None) -> Vec:
    """A register of a row, of which only `count` elements are read if that is given."""
    source = at if at.dtype in (F32, F16) else view(at, U8 if per_word == 4 else U16)
    lanes = per_word * register_lanes()
    return bitcast(load(source, lanes) if count is None else load_part(source, lanes, count), U32)


@primitive
def _reordered(words: Vec, bits: int) -> Vec:
    """Eight signed nibbles in order become unsigned, with the first four in the low halves of the bytes."""
    if bits != 4:
        return words
    for distance, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):
        moved = (words ^ words >> distance) & mask
        words = words ^ moved ^ moved << distance
    return words ^ 0x88888888


@primitive
def _store_square(to: Ptr, square: Vec, bits: int) -> None:
    store(to, transpose(_reordered(square, bits)), PANEL)


@primitive
def _whole_square(at: Ptr, stride: int, per_word: int, ahead: Ptr) -> Vec:
    """Fetches as much from `ahead`."""
    side = register_lanes()
    prefetch(ahead, side * side * per_word)
    return join_rows([_words(at + row * stride, per_word) for row in range(side)])


@routine
def _stage_lines(w: Loose, bits: Const, expert: int, index: int, to: Ptr) -> None:
    """Rows and inputs past the weight's edge are zeros."""
    side = register_lanes()
    stride = w.values.row_stride
    width = w.values.columns
    edge = to + w.lines * PANEL
    for top in range(0, PANEL, side):
        source = w.values.data + expert * w.values.expert_stride + (index * PANEL + top) * stride
        rows = w.rows - index * PANEL - top
        whole = width // (side * w.per_word) * side if rows >= side else 0
        for line in range(0, whole, side):
            ahead = source + PANEL * stride + line * w.per_word * side  # the next panel, in order of address
            square = _whole_square(source + line * w.per_word, stride, w.per_word, ahead)
            _store_square(to + line * PANEL + top, square, bits)
        for line in range(whole, w.lines, side):
            for row in range(side):
                left = width - line * w.per_word if row < rows else 0
                store(edge + row * side, _words(source + row * stride + line * w.per_word, w.per_word, left))
            _store_square(to + line * PANEL + top, load(edge, side, side, side), bits)


@primitive
def _interleaved(at: Ptr, stride: int, per_word: int, rows: Any, inputs: Any) -> Vec:
    """One line, of which only so many `rows` and `inputs` exist."""
    if per_word == 1:
        return bitcast(load_part(at, PANEL, where(inputs > 0, rows, 0)), U32)
    source = view(at, U8 if per_word == 4 else U16)
    line = full(0, U32, PANEL)
    for i in range(per_word):
        line |= cast(load_part(source + i * stride, PANEL, where(inputs > i, rows, 0)), U32) << 32 // per_word * i
    return line


@routine
def _stage_transposed(w: Loose, expert: int, index: int, to: Ptr) -> None:
    source = w.values.data + expert * w.values.expert_stride + index * PANEL
    stride = w.values.column_stride
    for line in range(w.lines):
        at = source + line * w.per_word * stride
        inputs = w.values.columns - line * w.per_word
        for i in range(w.per_word):
            prefetch(at + i * stride + 2 * PANEL)
        store(to + line * PANEL, _interleaved(at, stride, w.per_word, w.rows - index * PANEL, inputs))


@inline
def _stage_scales(scales: _Matrices, rows: int, expert: int, groups: int, index: int, to: Ptr) -> None:
    for group in range(groups):
        store(to + group * PANEL, full(0, F32, PANEL))
    for lane in range(min(PANEL, rows - index * PANEL)):
        source = scales.data + expert * scales.expert_stride + (index * PANEL + lane) * scales.row_stride
        for group in range(scales.columns):
            to[group * PANEL + lane] = source[group * scales.column_stride]


def _line_type(format: WeightFormat) -> DType:
    return U8 if format.bits else BF16 if format.inputs_per_line == 2 else F32


@inline
def staged_panel(loose: Loose, w: Weight, expert: int, index: int, stage: Ptr, sums: Ptr) -> Panel:
    if loose.transposed:
        _stage_transposed(loose, expert, index, view(stage, U32))
    else:
        _stage_lines(loose, w.format.bits, expert, index, view(stage, U32))
    lines = view(stage, _line_type(w.format))
    scales = stage + loose.lines * PANEL
    if loose.scales is None:
        return lines, None, None, sums
    _stage_scales(loose.scales, loose.rows, expert, w.groups, index, scales)
    return lines, scales, None, sums


class _Repack(NamedTuple):
    share: Share
    panels: int  # of an expert
    loose: Loose
    out: Weight


@Kernel
def repack_panels(a: _Repack, task: int, scratch: Ptr) -> None:
    w = a.out
    stage = view(scratch, F32)
    for panel in rows_for(a.share, task):
        lines, scales, _, _ = staged_panel(a.loose, w, panel // a.panels, panel % a.panels, stage, stage)
        copy(row_at(w.panels, panel), lines, w.depth // w.step * w.step_bytes)
        copy(w.scales + panel * w.groups * PANEL, scales, w.groups * PANEL)


def repack_weight(weight: QuantizedTensor, out: PackedWeight) -> None:
    w, loose = describe(weight)
    share = Share.of(len(out.data), PANEL * w.depth)
    arguments = _Repack(share, -(-loose.rows // PANEL), loose, Weight.of(out))
    repack_panels.launch(share.tasks, arguments, 4 * stage_floats(w, loose))
