"""The microkernel for codes so short that level * sub-scale fits in a byte, as in Q2_K and Q3_K.

Groups of 16 would need a step in floats after every four dot products. With their sub-scales folded into the weights, a
whole super-block is summed in integers, and that step comes once.
"""

from typing import Any

from ....formats import PANEL, SPAN, WeightFormat
from ....formats.codec import STEP
from ..rows import row_at
from ..simd import (
    F32,
    I16,
    I32,
    U8,
    Const,
    Ptr,
    Target,
    Vec,
    add_outer,
    bitcast,
    cast,
    dot_bytes,
    fma,
    full,
    inline,
    join_lanes,
    load,
    primitive,
    register_lanes,
    split_lanes,
    split_rows,
    store,
    unsigned_dot_bits,
)
from .decoding import integer_sub_scales, load_codes, load_super_scales, span_at
from .panels import Inputs, Panels, filled, prefetch_codes, prefetch_scales, starting_dots, store_sums
from .weights import Weight

_BOTH_BYTES = 0x0101


def _folded_bits(format: WeightFormat) -> int:
    assert format.folded_range
    return (len(format.folded_range) - 1).bit_length()


def folds(format: WeightFormat, target: Target) -> bool:
    """Whether `folded_tile` can multiply such weights, which it takes as unsigned bytes."""
    return bool(format.folded_range) and _folded_bits(format) <= unsigned_dot_bits(target)


def _sub_scales_of_span(scales: Ptr, block: Any, span: Any, format: WeightFormat) -> list[Vec]:
    """Loads int32 [PANEL] for each of the two groups of a super-block's span."""
    lines_per_span = 2 // format.groups_per_line
    first = scales + (block * format.lines_per_block + format.super_scale_lines + span * lines_per_span) * PANEL
    prefetch_scales(first)
    lines = [load(first + half // format.groups_per_line * PANEL, PANEL) for half in range(2)]
    return [integer_sub_scales(line, half, format) for half, line in enumerate(lines)]


def _folded(codes: Vec, sub_scales: Vec, format: WeightFormat) -> Vec:
    """Returns the bytes level * sub-scale, shifted to start at zero.

    One 16-bit product serves two codes: each result fits its byte, so whatever one carries into the other cancels.
    """
    assert format.folded_range
    factors = bitcast(sub_scales & 0xFFFF | sub_scales << 16, I16)
    shifts = (factors * -format.zero - format.folded_range.start) * _BOTH_BYTES
    return bitcast(bitcast(codes, I16) * factors + shifts, U8)


@primitive
def _multiply_span(dots: Vec, panels: Panels, x: Ptr, stride: int, block: Any, span: Any, format: WeightFormat) -> Vec:
    k = block * format.block + span * SPAN
    steps = SPAN // STEP
    sources = [
        (span_at(lines, k, format), _sub_scales_of_span(scales, block, span, format)) for lines, scales, *_ in panels
    ]

    def weights(step: int) -> Vec:
        half = 2 * step // steps
        return join_lanes([_folded(load_codes(at, step, format, PANEL), subs[half], format) for at, subs in sources])

    rows = [x + k + row * stride for row in range(dots.rows)]
    if dots.rows > 1:
        return dot_bytes(dots, weights, rows, steps, _folded_bits(format))
    # A single row has too few sums to hide the latency of a dot product, unless its spans overlap.
    return dots + dot_bytes(full(0, I32, dots.lanes), weights, rows, steps, _folded_bits(format))


@primitive
def _add_block(panels: Panels, dots: Vec, statistics: Ptr, stride: int, block: Any, format: WeightFormat) -> None:
    """Scales a super-block's integer sums, and adds them to the float ones."""
    for (_, scales, _, sums), part in zip(panels, split_lanes(dots, PANEL), strict=True):
        super_scales = load_super_scales(scales, block, format) / format.divisor
        for row, one in enumerate(split_rows(part)):
            products = cast(one, F32) * load(statistics + row * stride, 1)
            store(sums + row * PANEL, fma(products, super_scales, load(sums + row * PANEL, PANEL)))


@primitive
def _multiply_minimums(
    total: Vec, panels: Panels, statistics: Ptr, stride: int, block: Any, span: Any, format: WeightFormat
) -> Vec:
    """Adds the sub-scales of a span's minimums, each times the sum of its group's activations."""
    by_panel = [_sub_scales_of_span(minimums, block, span, format) for _, _, minimums, _ in panels]
    for half, sub_scales in enumerate(zip(*by_panel, strict=True)):
        columns = split_lanes(cast(join_lanes(sub_scales), F32), register_lanes())
        sums = statistics + 3 * (2 * span + half) + 1
        total = add_outer(total, lambda row, sums=sums: load(sums + row * stride, 1), columns.__getitem__, fma)  # type: ignore[misc]
    return total


@primitive
def _add_minimums(panels: Panels, total: Vec, block: Any, format: WeightFormat) -> None:
    for (_, _, minimums, sums), part in zip(panels, split_lanes(total, PANEL), strict=True):
        super_scales = load_super_scales(minimums, block, format)
        store(sums, fma(part, super_scales, load(sums, PANEL, part.rows, PANEL)), PANEL)


@inline
def folded_tile(
    x: Inputs, codes: Ptr, w: Weight, panels: Panels, row: int, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies int8 activations that have one scale for each super-block.

    Their statistics are those of each super-block or, if the weights have minimums, of each group.
    """
    statistics = row_at(x.statistics, row)
    stride = x.statistics.stride
    store_sums(panels, filled(0, F32, panels, rows))
    for block in range((w.padded_k + w.format.block - 1) // w.format.block):
        spans = min(w.format.block, w.padded_k - block * w.format.block) // SPAN
        dots = starting_dots(panels, statistics, stride, rows, x.offset)
        for span in range(spans):
            prefetch_codes(panels, rows, ahead, 2 * w.step_bytes, 2 * prefetch_step)
            dots = _multiply_span(dots, panels, codes, x.stride, block, span, w.format)
            ahead += 2 * prefetch_step
        _add_block(panels, dots, statistics, stride, block, w.format)
        if w.format.minimum:
            total = filled(0, F32, panels, rows)
            for span in range(spans):
                total = _multiply_minimums(total, panels, statistics, stride, block, span, w.format)
            _add_minimums(panels, total, block, w.format)
        statistics += 3 * (w.format.groups_per_block if w.format.minimum else 1)
