"""Unpacked weights: plain row-major matrices, as a checkpoint or a caller holds them.

A matmul repacks (stages) each panel as it reaches it, so it reads such a weight once, and only the experts that have
rows. Every format's line holds 32 bits of each row, so staging is always a transposition of 32-bit words.
"""

from typing import Any, NamedTuple

import torch

from ....formats import PANEL, PackedWeight, QuantizedTensor, WeightFormat
from ....formats.activations import grouping
from ....formats.quantized import broadcast_strides, scaled_by_row
from ....formats.weights import format_of
from ....runtime.memory import round_up
from ..jit import Kernel
from ..rows import Grid, row_at, task_rows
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
from .panels import Panel
from .weights import Weight, steps_of


class _Matrices(NamedTuple):
    """A stack of matrices [experts, rows, columns], with any strides."""

    data: Buffer
    expert_stride: int
    row_stride: int
    column_stride: int
    columns: int


class Unpacked(NamedTuple):
    """The kernel's view of a weight that is not packed."""

    values: _Matrices
    scales: _Matrices | None
    rows: int
    per_word: Const  # stored elements that become 32 bits of a line
    transposed: bool  # neighbouring rows, and not inputs, are adjacent in memory
    lines: int  # of a staged panel, with room for the last square to overshoot


def _matrices(x: torch.Tensor) -> _Matrices:
    *expert_stride, row_stride, column_stride = broadcast_strides(x)
    return _Matrices(
        data=x,
        expert_stride=sum(expert_stride),
        row_stride=row_stride,
        column_stride=column_stride,
        columns=x.shape[-1],
    )


def describe_unpacked(weight: torch.Tensor | QuantizedTensor) -> tuple[Weight, Unpacked]:
    """Returns the layout of a weight's staged panels, and a view of the weight itself.

    The weight is [rows, width] or [experts, rows, width]. float16 is staged as float32.
    """
    format = format_of(weight)
    *_, rows, width = weight.shape
    if isinstance(weight, torch.Tensor):
        format = format if format.inputs_per_line == 2 else WeightFormat(torch.float32)
        padded_k = round_up(width, format.inputs_per_line)
        groups = 0
        per_word = format.inputs_per_line
        values = _matrices(weight)
        scales = None
        lines = padded_k // per_word
    else:
        padded_k, size = grouping(width, format.group or "row")
        groups = padded_k // size
        per_word = 4
        lines = padded_k * format.bits // 32
        values = _matrices(weight.codes)
        scales = _matrices(scaled_by_row(weight).scales)
    unpacked = Unpacked(
        values=values,
        scales=scales,
        rows=rows,
        per_word=per_word,
        transposed=values.column_stride > 1,
        lines=round_up(lines, PANEL),
    )
    step, step_bytes = steps_of(format)
    staged = Weight(
        panels=None,
        scales=None,
        minimums=None,
        padded_k=padded_k,
        groups=groups,
        scales_stride=groups * PANEL,
        format=format,
        step=step,
        step_bytes=step_bytes,
    )
    return staged, unpacked


def stage_floats(w: Weight, unpacked: Unpacked) -> int:
    """Returns the scratch floats that a staged panel takes: its lines, then its scales.

    A square at the weight's edge is first put together where the scales will go.
    """
    return (unpacked.lines + max(w.groups, PANEL)) * PANEL


@primitive
def _words(at: Ptr, per_word: int, count: Any = None) -> Vec:
    """Loads one register of a row as 32-bit words. If `count` is given, only so many elements are read."""
    source = at if at.dtype in (F32, F16) else view(at, U8 if per_word == 4 else U16)
    lanes = per_word * register_lanes()
    return bitcast(load(source, lanes) if count is None else load_part(source, lanes, count), U32)


@primitive
def _reordered(words: Vec, bits: int) -> Vec:
    """Makes eight signed nibbles unsigned, and moves the first four into the low halves of the bytes."""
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
    """Loads a square of 32-bit words, one register for each row, and prefetches as much from `ahead`."""
    side = register_lanes()
    prefetch(ahead, side * side * per_word)
    return join_rows([_words(at + row * stride, per_word) for row in range(side)])


@routine
def _stage_lines(w: Unpacked, bits: Const, expert: int, index: int, to: Ptr) -> None:
    """Transposes panel `index` of a row-major weight into lines. Rows and inputs past its edge become zeros."""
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
    """Builds one line from a column-major weight, of which only so many `rows` and `inputs` exist."""
    if per_word == 1:
        return bitcast(load_part(at, PANEL, where(inputs > 0, rows, 0)), U32)
    source = view(at, U8 if per_word == 4 else U16)
    line = full(0, U32, PANEL)
    for i in range(per_word):
        line |= cast(load_part(source + i * stride, PANEL, where(inputs > i, rows, 0)), U32) << 32 // per_word * i
    return line


@routine
def _stage_transposed(w: Unpacked, expert: int, index: int, to: Ptr) -> None:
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
def staged_panel(unpacked: Unpacked, w: Weight, expert: int, index: int, stage: Ptr, sums: Ptr) -> Panel:
    """Repacks an expert's panel `index` into `stage`, and returns it as the microkernel takes it."""
    if unpacked.transposed:
        _stage_transposed(unpacked, expert, index, view(stage, U32))
    else:
        _stage_lines(unpacked, w.format.bits, expert, index, view(stage, U32))
    lines = view(stage, _line_type(w.format))
    scales = stage + unpacked.lines * PANEL
    if unpacked.scales is None:
        return lines, None, None, sums
    _stage_scales(unpacked.scales, unpacked.rows, expert, w.groups, index, scales)
    return lines, scales, None, sums


class _Repack(NamedTuple):
    grid: Grid
    panels: int  # of an expert
    unpacked: Unpacked
    out: Weight


@Kernel
def repack_panels(a: _Repack, task: int, scratch: Ptr) -> None:
    w = a.out
    stage = view(scratch, F32)
    for panel in task_rows(a.grid, task):
        lines, scales, _, _ = staged_panel(a.unpacked, w, panel // a.panels, panel % a.panels, stage, stage)
        copy(row_at(w.panels, panel), lines, w.padded_k // w.step * w.step_bytes)
        copy(w.scales + panel * w.groups * PANEL, scales, w.groups * PANEL)


def repack_weight(weight: QuantizedTensor, out: PackedWeight) -> None:
    w, unpacked = describe_unpacked(weight)
    grid = Grid.of(len(out.data), PANEL * w.padded_k)
    arguments = _Repack(grid=grid, panels=-(-unpacked.rows // PANEL), unpacked=unpacked, out=Weight.of(out))
    repack_panels.launch(grid.tasks, arguments, 4 * stage_floats(w, unpacked))
