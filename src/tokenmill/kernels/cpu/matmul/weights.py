"""Reading and writing the packed layout that `formats.weights` describes."""

import functools
from typing import Any, NamedTuple

import torch

from ....formats import PANEL, SPAN, PackedWeight, WeightFormat
from ....formats.weights import STEP, UNIT_LINES
from ..jit import Kernel
from ..quantize import TINY, magnitude_bits
from ..rows import Rows, Share, row_at, rows_for, rows_of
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
    """`PackedWeight` as a kernel sees it. A row of `panels` is a panel."""

    panels: Any  # `Rows`; None if the panels are staged from a loose weight
    scales: Buffer  # None for floats
    minimums: Buffer  # None if the format has none
    depth: int  # padded inputs
    groups: int
    scales_stride: int  # from one panel's scales, or minimums, to the next one's
    format: WeightFormat
    step: Const  # inputs that a product takes at a time
    step_bytes: Const  # of a panel

    @classmethod
    def of(cls, weight: PackedWeight) -> "Weight":
        sizes = weight.padded_width, weight.groups, 0 if weight.scales is None else weight.scales.stride(0)
        return cls(rows_of(weight.data), weight.scales, weight.minimums, *sizes, *steps_of(weight.format))


@functools.cache
def steps_of(format: WeightFormat) -> tuple[WeightFormat, int, int]:
    """The last three fields of `Weight`."""
    step = format.inputs_per_line if not format.bits else 16 if format.group == 16 else SPAN
    return format, step, step * PANEL * (format.bits or 8 * format.dtype.itemsize) // 8


@inline
def group_size(w: Weight) -> int:
    return w.depth if w.format.group == "row" else w.format.group  # type: ignore[return-value]


def scale_line(scales: Ptr, group: Any, format: WeightFormat) -> Ptr:
    """Where a group's scales or minimums are, given its panel's."""
    if format.block:
        group = group + (divide(group, format.groups_per_block)[0].element + 1) * UNIT_LINES
    return scales + group * PANEL  # type: ignore[no-any-return]


@primitive
def load_scales(scales: Ptr, group: Any, format: WeightFormat, lane: int = 0, lanes: int = PANEL) -> Vec:
    """A group's scales or minimums as float32, for `lanes` rows of a panel from `lane` on."""
    stored: Vec = load(scale_line(scales, group, format) + lane, lanes)
    if not format.block:
        return stored
    block = divide(group, format.groups_per_block)[0].element
    units = view(scales + block * ((UNIT_LINES + format.groups_per_block) * PANEL), F16)
    return cast(stored, F32) * load(units + lane, lanes)


def load_codes(span: Ptr, step: int, bits: int, lanes: int) -> Vec:
    """The bytes of one step of a span, for `lanes` rows. `step` may be known only at run time."""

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


def decode_byte(words: Vec, byte: int, format: WeightFormat) -> Vec:
    """code - zero as float32, for one of the four codes in each 32-bit lane."""
    if format.floating:
        return cast(bitcast(cast(bitcast(words, U32) >> 8 * byte, U8), F8), F32)
    return cast((bitcast(words, I32) << 24 - 8 * byte >> 24) - format.zero, F32)


class _Quantize(NamedTuple):
    share: Share  # of panels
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
    peaks = full(0, I32, SPAN)
    for i in range(0, size, SPAN):
        peaks = maximum(peaks, magnitude_bits(load_part(values + i, SPAN, count - i)))
    peak = max_lanes(peaks)
    if format.bits == 8:
        return bitcast(peak, F32) / 127.0
    # Q4_0 gives the code -8 to the first value of largest magnitude, whatever its sign.
    return load(values + item(min_lanes(where(peaks == peak, iota(SPAN), SPAN))), 1) / -8.0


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
    for panel in rows_for(a.share, task):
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
    share = Share.of(len(out.data), PANEL * out.shape[1])
    quantize_panels.launch(share.tasks, _Quantize(share, *out.shape, rows_of(values), Weight.of(out)))
