"""Decodes packed codes and scales into registers, as `formats.codec` declares them."""

import functools
import operator
from typing import Any, NamedTuple

from ....formats import PANEL, WeightFormat
from ....formats.codec import E8M0, STEP
from ..simd import (
    F8,
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    U32,
    Ptr,
    Target,
    Vec,
    bitcast,
    cast,
    current_target,
    divide,
    load,
    look_up,
    maximum,
    primitive,
    unsigned_dot_bits,
    view,
)

LINE = PANEL * STEP  # bytes in a line of codes
_E4M3_IN_HALF = 256  # an E4M3 number over the float16 that has the same exponent and mantissa fields


class DotForm(NamedTuple):
    """The bytes in which a format's levels go to `dot_bytes`: each is level + zero, and has so many bits."""

    bits: int
    signed: bool
    zero: int


def dot_form(format: WeightFormat, target: Target) -> DotForm:
    """A table is shifted to start at zero where the target allows it, since unsigned bytes cost less."""
    if not format.table:
        return DotForm(bits=format.bits, signed=format.bits == 8, zero=format.zero)
    bits = (max(format.table) - min(format.table)).bit_length()
    if bits > unsigned_dot_bits(target):
        return DotForm(bits=8, signed=True, zero=0)
    return DotForm(bits=bits, signed=False, zero=-min(format.table))


def span_at(lines: Ptr, k: Any, format: WeightFormat) -> Ptr:
    """Returns the address of the span that holds input `k`, given that of its panel."""
    span: Vec = k >> 5
    return lines + span * (format.bits * LINE)


def load_codes(span: Ptr, step: Any, format: WeightFormat, lanes: int) -> Vec:
    """Unpacks one step of a span to a byte for each code, for `lanes` rows. `step` may be a run-time value."""
    if format.bits == 8:
        return load(view(span + step * LINE, I8), STEP * lanes)
    fields = []
    for plane in format.planes:
        line, shift = plane.place(step)
        words: Vec = load(view(span + line * LINE, U32), lanes)
        fields.append((words >> shift & plane.mask) << plane.low)
    return bitcast(functools.reduce(operator.or_, fields), U8)


def load_dot_bytes(span: Ptr, step: Any, format: WeightFormat) -> Vec:
    """Loads one step of a panel's span in its `dot_form`."""
    codes = load_codes(span, step, format, PANEL)
    if not format.table:
        return codes
    form = dot_form(format, current_target())
    return bitcast(look_up([level + form.zero for level in format.table], codes), I8 if form.signed else U8)


def load_levels(span: Ptr, step: Any, format: WeightFormat, lanes: int) -> Vec:
    """Loads one step of a span as bytes that are level + `format.zero`: int8, or FP8 in a floating format."""
    codes = load_codes(span, step, format, lanes)
    return bitcast(look_up(format.table, codes) if format.table else codes, I8)


def dequantize_byte(words: Vec, byte: int, format: WeightFormat) -> Vec:
    """Returns a float32 level, for one of the four bytes of `load_levels` in each 32-bit lane."""
    if format.floating:
        return cast(bitcast(cast(bitcast(words, U32) >> 8 * byte, U8), F8), F32)
    return cast((bitcast(words, I32) << 24 - 8 * byte >> 24) - format.zero, F32)


def scale_line(scales: Ptr, group: Any, format: WeightFormat) -> Ptr:
    """Returns the address of a group's scales or minimums, given that of its panel's."""
    line: Vec = group
    if format.block:
        block, within = (part.element for part in divide(group, format.groups_per_block))
        if format.groups_per_line == 1:
            line = group + (block + 1) * format.super_scale_lines
        else:
            line = block * format.lines_per_block + format.super_scale_lines + (within >> 1)
    return scales + line * PANEL


def load_super_scales(scales: Ptr, block: Any, format: WeightFormat, lane: Any = 0, lanes: int = PANEL) -> Vec:
    """Loads a super-block's scales as float32, for `lanes` rows of a panel from `lane` on."""
    dtype = F16 if format.dtype.itemsize == 2 else F32
    return load(view(scales + block * (format.lines_per_block * PANEL), dtype) + lane, lanes)


def integer_sub_scales(stored: Vec, within: Vec | int, format: WeightFormat) -> Vec:
    """Returns as int32 the sub-scales of the group `within` a super-block, from the bytes of their line."""
    if format.sub_scale == "uint4":
        return cast(bitcast(stored, U8), I32) >> (within & 1) * 4 & 15
    return cast(stored, I32)


def _sub_scales(stored: Vec, within: Vec, format: WeightFormat) -> Vec:
    if format.sub_scale == "e4m3":  # the mask drops the copy of the sign that the shift leaves in the exponent
        return cast(bitcast(cast(stored, I16) << 7 & ~0x4000, F16), F32)
    return cast(integer_sub_scales(stored, within, format), F32)


@primitive
def load_scales(scales: Ptr, group: Any, format: WeightFormat, lane: int = 0, lanes: int = PANEL) -> Vec:
    """Loads a group's scales over the divisor, or its minimums, as float32 for `lanes` rows from `lane` on."""
    stored: Vec = load(scale_line(scales, group, format) + lane, lanes)
    factor = (_E4M3_IN_HALF if format.sub_scale == "e4m3" else 1) / format.divisor

    def with_factor(x: Vec) -> Vec:
        return x if factor == 1 else x * factor

    if format.dtype == E8M0:  # the lowest code is a subnormal number
        return with_factor(bitcast(maximum(cast(stored, I32) << 23, 1 << 22), F32))
    if not format.block:
        return with_factor(stored)
    block, within = (part.element for part in divide(group, format.groups_per_block))
    return _sub_scales(stored, within, format) * with_factor(load_super_scales(scales, block, format, lane, lanes))
