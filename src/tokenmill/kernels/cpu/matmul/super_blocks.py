"""The microkernel for weights in super-blocks, as K-quants are, and activations with one scale for each of those.

Within a super-block only the integer sub-scales apply, at one multiply-add for each group. The scales of both sides,
and the minimums, come once at its end. In Q2_K and Q3_K, level * sub-scale fits in a byte, so the sub-scales are
*folded* into the weights and the whole super-block is summed in integers.
"""

from typing import Any

from ....formats import PANEL, SPAN, WeightFormat
from ....formats.codec import STEP
from ..simd import (
    F32,
    I16,
    I32,
    U8,
    Const,
    Ptr,
    Vec,
    add_outer,
    bitcast,
    cast,
    current_target,
    dot_bytes,
    fma,
    full,
    inline,
    join_lanes,
    join_rows,
    load,
    pinned,
    primitive,
    register_lanes,
    split_lanes,
    split_rows,
    store,
    view,
)
from .block_inputs import BlockRecord
from .decoding import dot_form, integer_sub_scales, load_codes, load_dot_bytes, load_super_scales, span_at
from .panels import Inputs, Panels, filled, prefetch_codes, prefetch_scales, store_sums
from .weights import Weight

_BOTH_BYTES = 0x0101


def _sub_scales_of_span(scales: Ptr, block: Any, span: Any, format: WeightFormat) -> list[Vec]:
    """Loads int32 [PANEL] for each of the one or two groups in a super-block's span."""
    count = SPAN * format.groups_per_block // format.block
    groups = [span * count + index for index in range(count)]
    first = scales + (block * format.lines_per_block + format.super_scale_lines) * PANEL
    lines = [first + (group >> format.groups_per_line - 1) * PANEL for group in groups]
    prefetch_scales(lines[0])
    return [integer_sub_scales(load(line, PANEL), group, format) for line, group in zip(lines, groups, strict=True)]


@primitive
def _starting_dots(panels: Panels, x: Ptr, stride: int, rows: int, index: Any, record: BlockRecord) -> Vec:
    """Returns the integer sums that cancel the weights' excess, from the start `index` of each row's record."""
    if not record.excess:
        return filled(0, I32, panels, rows)
    starts = (load(view(x + row * stride + record.starts_at, I32) + index, 1) for row in range(rows))
    return join_rows([full(start, I32, PANEL * len(panels)) for start in starts])


@primitive
def _multiply_groups(
    total: Vec, panels: Panels, x: Ptr, stride: int, block: Any, span: Any, format: WeightFormat, record: BlockRecord
) -> Vec:
    """Adds the integer sums of a span's groups to the float32 `total`, each times its sub-scale."""
    spans = [span_at(lines, block * format.block + span * SPAN, format) for lines, *_ in panels]
    by_panel = [_sub_scales_of_span(scales, block, span, format) for _, scales, *_ in panels]
    steps = record.group // STEP
    for index, sub_scales in enumerate(zip(*by_panel, strict=True)):

        def weights(step: int, first: int = index * steps) -> Vec:
            return join_lanes([load_dot_bytes(at, first + step, format) for at in spans])

        rows = [x + row * stride + span * SPAN + index * record.group for row in range(total.rows)]
        dots = _starting_dots(panels, x, stride, total.rows, span * (SPAN // record.group) + index, record)
        dots = dot_bytes(dots, weights, rows, steps, dot_form(format, current_target()).bits)
        total = _add_scaled(total, dots, cast(join_lanes(sub_scales), F32))
    return total


def _add_scaled(total: Vec, dots: Vec, factors: Vec) -> Vec:
    """Returns total + dots * factors, a register at a time."""
    rows = []
    for row_total, row_dots in zip(split_rows(total), split_rows(dots), strict=True):
        parts = zip(*(split_lanes(one, register_lanes()) for one in (row_dots, factors, row_total)), strict=True)
        rows.append(join_lanes([pinned(fma(cast(part, F32), factor, before)) for part, factor, before in parts]))
    return join_rows(rows)


def _folded(codes: Vec, sub_scales: Vec, format: WeightFormat) -> Vec:
    """Returns the bytes level * sub-scale, shifted to start at zero.

    One 16-bit product serves two codes: each result fits its byte, so whatever one carries into the other cancels.
    """
    assert format.folded_range
    factors = bitcast(sub_scales & 0xFFFF | sub_scales << 16, I16)
    shifts = (factors * -format.zero - format.folded_range.start) * _BOTH_BYTES
    return bitcast(bitcast(codes, I16) * factors + shifts, U8)


@primitive
def _multiply_folded(
    dots: Vec, panels: Panels, x: Ptr, stride: int, block: Any, span: Any, format: WeightFormat, record: BlockRecord
) -> Vec:
    """Adds a span's products, with their sub-scales, to the int32 `dots`."""
    k = block * format.block + span * SPAN
    steps = SPAN // STEP
    sources = [
        (span_at(lines, k, format), _sub_scales_of_span(scales, block, span, format)) for lines, scales, *_ in panels
    ]

    def weights(step: int) -> Vec:
        half = 2 * step // steps
        return join_lanes([_folded(load_codes(at, step, format, PANEL), subs[half], format) for at, subs in sources])

    rows = [x + row * stride + span * SPAN for row in range(dots.rows)]
    if dots.rows > 1:
        return dot_bytes(dots, weights, rows, steps, record.folded_bits)
    # A single row has too few sums to hide the latency of a dot product, unless its spans overlap.
    return dots + dot_bytes(full(0, I32, dots.lanes), weights, rows, steps, record.folded_bits)


@primitive
def _multiply_minimums(
    total: Vec, panels: Panels, x: Ptr, stride: int, block: Any, span: Any, format: WeightFormat, record: BlockRecord
) -> Vec:
    """Adds the sub-scales of a span's minimums, each times the sum of its group's activations."""
    by_panel = [_sub_scales_of_span(minimums, block, span, format) for _, _, minimums, _ in panels]
    for index, sub_scales in enumerate(zip(*by_panel, strict=True)):
        columns = split_lanes(cast(join_lanes(sub_scales), F32), register_lanes())

        def sum_of(row: int, group: Any = span * (SPAN // record.group) + index) -> Vec:
            return load(view(x + row * stride + record.sums_at, F32) + group, 1)

        total = add_outer(total, sum_of, columns.__getitem__, fma)
    return total


@primitive
def _add_block(
    panels: Panels, total: Vec, x_scales: Ptr, stride: int, block: Any, format: WeightFormat, of_minimums: bool
) -> None:
    """Scales a super-block's total by the scales of both sides, and adds it to the panels' sums."""
    for (_, scales, minimums, sums), part in zip(panels, split_lanes(total, PANEL), strict=True):
        super_scales = load_super_scales(minimums if of_minimums else scales, block, format) / format.divisor
        for row, one in enumerate(split_rows(part)):
            products = cast(one, F32) * load(view(x_scales + row * stride, F32), 1)
            store(sums + row * PANEL, fma(products, super_scales, load(sums + row * PANEL, PANEL)))


@inline
def super_block_tile(
    x: Inputs, records: Ptr, w: Weight, panels: Panels, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies staged rows of `BlockRecord`s by the panels."""
    steps = SPAN // w.step
    store_sums(panels, filled(0, F32, panels, rows))
    for block in range((w.padded_k + w.format.block - 1) // w.format.block):
        spans = min(w.format.block, w.padded_k - block * w.format.block) // SPAN
        if x.record.folded_bits:
            total = _starting_dots(panels, records, x.stride, rows, 0, x.record)
        else:
            total = filled(0, F32, panels, rows)
        for span in range(spans):
            prefetch_codes(panels, rows, ahead, SPAN // w.step * w.step_bytes, steps * prefetch_step)
            if x.record.folded_bits:
                total = _multiply_folded(total, panels, records, x.stride, block, span, w.format, x.record)
            else:
                total = _multiply_groups(total, panels, records, x.stride, block, span, w.format, x.record)
            ahead += steps * prefetch_step
        _add_block(panels, total, records + x.record.scale_at, x.stride, block, w.format, False)
        if w.format.minimum:
            offsets = filled(0, F32, panels, rows)
            for span in range(spans):
                offsets = _multiply_minimums(offsets, panels, records, x.stride, block, span, w.format, x.record)
            _add_block(panels, offsets, records + x.record.scale_at, x.stride, block, w.format, True)
        records += x.record.size
