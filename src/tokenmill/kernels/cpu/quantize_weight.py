"""Quantises floats into a packed weight. A panel's rows are the lanes, so no step works across lanes."""

from typing import NamedTuple

import torch

from ...formats import PANEL, SPAN, PackedWeight, WeightFormat
from ...formats.codec import STEP
from .jit import Kernel
from .quantize import TINY, magnitude_bits
from .rows import Grid, Rows, row_at, rows_of, task_rows
from .simd import (
    F32,
    I32,
    Buffer,
    Ptr,
    Vec,
    absolute,
    bitcast,
    cast,
    copysign,
    full,
    inline,
    iota,
    load,
    load_part,
    maximum,
    minimum,
    primitive,
    round_to_int,
    store,
    transpose,
    view,
    where,
)


class Panels(NamedTuple):
    """The packed weight that is to be filled."""

    rows: int
    width: int
    groups: int
    group_size: int
    format: WeightFormat
    data: Buffer
    scales: Buffer

    @classmethod
    def of(cls, weight: PackedWeight) -> "Panels":
        return cls(
            rows=weight.shape[0],
            width=weight.shape[1],
            groups=weight.groups,
            group_size=weight.padded_width // weight.groups,
            format=weight.format,
            data=weight.data,
            scales=weight.scales,
        )


def panel_scratch_bytes(out: Panels) -> int:
    return 4 * PANEL * (SPAN + out.group_size)


@inline
def _transpose_span(values: Ptr, stride: int, columns: Ptr) -> None:
    """Writes `values` [PANEL, SPAN] to `columns` as float32 [SPAN, PANEL]."""
    for first in range(0, SPAN, PANEL):
        store(columns + first * PANEL, transpose(load(values + first, PANEL, PANEL, stride)), PANEL)


@inline
def _transpose_edge(values: Ptr, stride: int, rows: int, width: int, staged: Ptr, columns: Ptr) -> None:
    """Does what `_transpose_span` does where there are fewer `rows` or less `width`, with zeros as padding."""
    for row in range(PANEL):
        store(staged + row * SPAN, load_part(values + row * stride, SPAN, width if row < rows else 0))
    _transpose_span(staged, SPAN, columns)


@inline
def _scales_of(columns: Ptr, size: int, format: WeightFormat) -> Vec:
    """Returns the round-to-nearest scale of one group of each row, as ggml's Q8_0 and Q4_0 define it."""
    extremes = load(columns, PANEL)
    maxima = magnitude_bits(extremes)
    for i in range(1, size):
        x = load(columns + i * PANEL, PANEL)
        extremes = where(magnitude_bits(x) > maxima, x, extremes)
        maxima = maximum(maxima, magnitude_bits(x))
    if format.bits == 8:
        return bitcast(maxima, F32) / 127.0
    return extremes / -8.0  # Q4_0 gives the code -8 to the first value of largest magnitude, whatever its sign


def _codes_of(x: Vec, format: WeightFormat) -> Vec:
    if format.bits == 4:
        return cast(minimum(x + 8.5, 15.0), I32)
    if format.group == "row":
        return round_to_int(x) & 0xFF
    return cast(maximum(x + copysign(0.49999997, x), -127.0), I32) & 0xFF  # Q8_0 rounds halves away from zero


@primitive
def _line_of(columns: Ptr, inverses: Vec, format: WeightFormat) -> Vec:
    """Returns the line that holds the next `32 // format.bits` columns, as a word for each row."""
    line = full(0, I32, PANEL)
    for i in range(32 // format.bits):
        step, byte = divmod(i, STEP)
        line |= _codes_of(load(columns + i * PANEL, PANEL) * inverses, format) << 8 * byte + step * format.bits
    return line


@inline
def quantize_panel(out: Panels, panel: int, values: Ptr, stride: int, scratch: Ptr) -> None:
    """Fills one panel from `values`, which points to its first row."""
    staged = view(scratch, F32)
    columns = staged + PANEL * SPAN
    lines = out.group_size // SPAN * out.format.bits
    rows = out.rows - panel * PANEL
    present = iota(PANEL) < full(rows, I32, 1)
    for group in range(out.groups):
        for i in range(0, out.group_size, SPAN):
            start = group * out.group_size + i
            if rows >= PANEL and start + SPAN <= out.width:
                _transpose_span(values + start, stride, columns + i * PANEL)
            else:
                _transpose_edge(values + start, stride, rows, out.width - start, staged, columns + i * PANEL)
        index = panel * out.groups + group
        scales = where(present, _scales_of(columns, out.group_size, out.format), 0.0)
        store(out.scales + index * PANEL, scales)
        inverses = where(absolute(scales) > TINY, 1.0 / scales, 0.0)
        for line in range(lines):
            words = _line_of(columns + line * (32 // out.format.bits * PANEL), inverses, out.format)
            store(view(out.data, I32) + (index * lines + line) * PANEL, where(present, words, 0))


class _Quantize(NamedTuple):
    grid: Grid  # of panels
    values: Rows
    out: Panels


@Kernel
def quantize_panels(a: _Quantize, task: int, scratch: Ptr) -> None:
    for panel in task_rows(a.grid, task):
        quantize_panel(a.out, panel, row_at(a.values, panel * PANEL), a.values.stride, scratch)


def quantize_weight(values: torch.Tensor, out: PackedWeight) -> None:
    grid = Grid.of(len(out.data), PANEL * out.shape[1])
    arguments = _Quantize(grid=grid, values=rows_of(values), out=Panels.of(out))
    quantize_panels.launch(grid.tasks, arguments, panel_scratch_bytes(arguments.out))
