"""Reads and writes the packed weight layout that `formats.weights` describes."""

import functools
from typing import Any, NamedTuple

import torch

from ....formats import PANEL, SPAN, PackedWeight, WeightFormat
from ....formats.weights import STEP, SUPER_SCALE_LINES
from ..jit import Kernel
from ..quantize import TINY, magnitude_bits
from ..rows import Grid, Rows, row_at, rows_of, task_rows
from ..simd import (
    F8,
    F16,
    F32,
    I8,
    I32,
    U8,
    U32,
    Buffer,
    Const,
    Ptr,
    Vec,
    absolute,
    bitcast,
    cast,
    copysign,
    divide,
    full,
    inline,
    iota,
    item,
    load,
    load_part,
    max_lanes,
    maximum,
    min_lanes,
    minimum,
    primitive,
    round_to_int,
    split_lanes,
    store,
    view,
    where,
)

LINE = PANEL * STEP  # bytes in a line of codes


class Weight(NamedTuple):
    """The kernel's view of a `PackedWeight`. A row of `panels` is a panel."""

    panels: Any  # `Rows`; None if the panels are staged from an unpacked weight
    scales: Buffer  # None for floats
    minimums: Buffer  # None if the format has none
    padded_k: int  # in_features, padded
    groups: int
    scales_stride: int  # from one panel's scales, or minimums, to the next one's
    format: WeightFormat
    step: Const  # inputs that the microkernel takes at a time
    step_bytes: Const  # of a panel

    @classmethod
    def of(cls, weight: PackedWeight) -> "Weight":
        step, step_bytes = steps_of(weight.format)
        return cls(
            panels=rows_of(weight.data),
            scales=weight.scales,
            minimums=weight.minimums,
            padded_k=weight.padded_width,
            groups=weight.groups,
            scales_stride=0 if weight.scales is None else weight.scales.stride(0),
            format=weight.format,
            step=step,
            step_bytes=step_bytes,
        )


@functools.cache
def steps_of(format: WeightFormat) -> tuple[int, int]:
    """Returns how many inputs the microkernel takes at a time, and how many bytes of a panel those fill."""
    step = format.inputs_per_line if not format.bits else 16 if format.group == 16 else SPAN
    return step, step * PANEL * (format.bits or 8 * format.dtype.itemsize) // 8


@inline
def group_size(w: Weight) -> int:
    return w.padded_k if w.format.group == "row" else w.format.group  # type: ignore[return-value]


def scale_line(scales: Ptr, group: Any, format: WeightFormat) -> Ptr:
    """Returns the address of a group's scales or minimums, given that of its panel's."""
    if format.block:
        group = group + (divide(group, format.groups_per_block)[0].element + 1) * SUPER_SCALE_LINES
    return scales + group * PANEL  # type: ignore[no-any-return]


@primitive
def load_scales(scales: Ptr, group: Any, format: WeightFormat, lane: int = 0, lanes: int = PANEL) -> Vec:
    """Loads a group's scales or minimums as float32, for `lanes` rows of a panel from `lane` on.

    In a format with super-blocks, they are the group's sub-scales times the super-block scale.
    """
    stored: Vec = load(scale_line(scales, group, format) + lane, lanes)
    if not format.block:
        return stored
    super_block = divide(group, format.groups_per_block)[0].element
    super_scales = view(scales + super_block * ((SUPER_SCALE_LINES + format.groups_per_block) * PANEL), F16)
    return cast(stored, F32) * load(super_scales + lane, lanes)


def load_codes(span: Ptr, step: int, bits: int, lanes: int) -> Vec:
    """Unpacks one step of a span to a byte for each code, for `lanes` rows. `step` may be a run-time value."""

    def field(line: int, shift: int, width: int) -> Vec:
        words: Vec = load(view(span + line * LINE, U32), lanes)
        return (words >> shift) & ((1 << width) - 1) * 0x01010101

    if bits == 8:
        return load(view(span + step * LINE, I8), STEP * lanes)
    codes = field(step >> 1, (step & 1) * 4, 4)
    if bits > 4:
        position = step * (bits - 4)
        codes |= field(4 + (position >> 3), position & 7, bits - 4) << 4
    return bitcast(codes, U8)


def dequantize_byte(words: Vec, byte: int, format: WeightFormat) -> Vec:
    """Returns code - zero point as float32, for one of the four codes in each 32-bit lane."""
    if format.floating:
        return cast(bitcast(cast(bitcast(words, U32) >> 8 * byte, U8), F8), F32)
    return cast((bitcast(words, I32) << 24 - 8 * byte >> 24) - format.zero, F32)


class _Quantize(NamedTuple):
    grid: Grid  # of panels
    rows: int
    width: int
    values: Rows
    w: Weight


@primitive
def _store_codes(span: Ptr, codes: Vec, bits: int) -> None:
    """Writes one row's int32 codes [SPAN], of 4 or 8 bits."""
    words = split_lanes(bitcast(cast(codes, U8), U32), 1)
    if bits == 4:
        words = [low | (high << 4) for low, high in zip(words[::2], words[1::2], strict=True)]
    for line, word in enumerate(words):
        store(view(span + line * LINE, U32), word)


@inline
def _scale_of(values: Ptr, size: int, count: int, format: WeightFormat) -> Vec:
    """Returns the round-to-nearest scale of one group, as ggml's Q8_0 and Q4_0 define it."""
    maxima = full(0, I32, SPAN)
    for i in range(0, size, SPAN):
        maxima = maximum(maxima, magnitude_bits(load_part(values + i, SPAN, count - i)))
    amax = max_lanes(maxima)
    if format.bits == 8:
        return bitcast(amax, F32) / 127.0
    # Q4_0 gives the code -8 to the first value of largest magnitude, whatever its sign.
    return load(values + item(min_lanes(where(maxima == amax, iota(SPAN), SPAN))), 1) / -8.0


@primitive
def _codes_of(x: Vec, format: WeightFormat) -> Vec:
    if format.bits == 4:
        return cast(minimum(x + 8.5, 15.0), I32)
    if format.group == "row":
        return round_to_int(x)
    return cast(maximum(x + copysign(0.49999997, x), -127.0), I32)  # Q8_0 rounds halves away from zero


@Kernel
def quantize_panels(a: _Quantize, task: int, scratch: Ptr) -> None:
    w = a.w
    size = group_size(a.w)
    for panel in task_rows(a.grid, task):
        for lane in range(min(PANEL, a.rows - panel * PANEL)):
            values = row_at(a.values, panel * PANEL + lane)
            codes = row_at(w.panels, panel) + STEP * lane
            for group in range(w.groups):
                start = group * size
                scale = _scale_of(values + start, size, a.width - start, w.format)
                store(w.scales + (panel * w.groups + group) * PANEL + lane, scale)
                inverse = where(absolute(scale) > TINY, 1.0 / scale, 0.0)
                for i in range(start, start + size, SPAN):
                    rounded = _codes_of(load_part(values + i, SPAN, a.width - i) * inverse, w.format)
                    _store_codes(codes + i // SPAN * w.format.bits * LINE, rounded, w.format.bits)


def quantize_weight(values: torch.Tensor, out: PackedWeight) -> None:
    grid = Grid.of(len(out.data), PANEL * out.shape[1])
    rows, width = out.shape
    arguments = _Quantize(grid=grid, rows=rows, width=width, values=rows_of(values), w=Weight.of(out))
    quantize_panels.launch(grid.tasks, arguments)
