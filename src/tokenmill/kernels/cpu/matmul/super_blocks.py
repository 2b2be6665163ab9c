"""The microkernel for weights in super-blocks, as K-quants are, and activations with one scale for each of those.

Within a super-block only the integer sub-scales apply. The scales of both sides, and the minimums, come once at its
end. How the sub-scales apply depends on the target's dot product:

- One that widens 16-bit sums multiplies by them as it does so, and the whole super-block is summed in integers.
- Otherwise, in Q2_K and Q3_K, level * sub-scale fits in a byte, so they are *folded* into the weights.
- Otherwise each group takes a multiply-add of floats.
"""

import functools
from typing import Any

from ....formats import PANEL, SPAN, WeightFormat
from ....formats.codec import STEP
from ..simd import (
    F32,
    I32,
    Const,
    Ptr,
    Vec,
    Widening,
    add_outer,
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
    routine,
    split_lanes,
    split_rows,
    store,
    view,
)
from .block_inputs import BlockRecord
from .block_weights import new_stage, spans_of, stage_span
from .decoding import dot_form, load_super_scales
from .panels import Inputs, Panels, filled, offset_sums, prefetch_codes, store_sums
from .weights import Weight


@primitive
def _starting_dots(panels: Panels, x: Ptr, stride: int, rows: int, index: Any, record: BlockRecord) -> Vec:
    """Returns the int32 sums that cancel the weights' excess, from the start `index` of each row's record."""
    if not record.excess or record.run:
        return filled(0, I32, panels, rows)
    starts = (load(view(x + row * stride + record.starts_at, I32) + index, 1) for row in range(rows))
    return join_rows([full(start, I32, PANEL * len(panels)) for start in starts])


def _add_scaled(total: Vec, dots: Vec, factors: Vec) -> Vec:
    """Returns total + dots * factors, a register at a time."""
    rows = []
    for row_total, row_dots in zip(split_rows(total), split_rows(dots), strict=True):
        parts = zip(*(split_lanes(one, register_lanes()) for one in (row_dots, factors, row_total)), strict=True)
        rows.append(join_lanes([pinned(fma(cast(part, F32), factor, before)) for part, factor, before in parts]))
    return join_rows(rows)


@primitive
def _multiply_span(
    total: Vec,
    panels: Panels,
    stage: Ptr | None,
    x: Ptr,
    stride: int,
    block: Any,
    span: Any,
    format: WeightFormat,
    record: BlockRecord,
) -> Vec:
    """Adds a span's products, with their sub-scales, to `total`."""
    sources = spans_of(panels, stage, block, span, format, record)
    records = [x + row * stride for row in range(total.rows)]
    size = SPAN if record.folded_bits else record.group
    bits = record.folded_bits or dot_form(format, current_target()).bits
    for index in range(SPAN // size):

        def weights(step: int, first: int = index * size // STEP) -> Vec:
            return join_lanes([source.step(first + step) for source in sources])

        group = span * (SPAN // size) + index
        multiply = functools.partial(
            dot_bytes,
            weights=weights,
            inputs=[at + group * size for at in records],
            steps=size // STEP,
            bits=bits,
            staged=stage is not None,
        )
        if record.folded_bits:
            # A single row has too few sums to hide the latency of a dot product, unless its spans overlap.
            return multiply(total) if total.rows > 1 else total + multiply(full(0, I32, total.lanes))
        factors = join_lanes([source.factors(index) for source in sources])
        if record.run:
            first_start = group * (size // record.inputs_per_start)
            starts = [view(at + record.starts_at, I32) + first_start for at in records] if record.excess else []
            total = multiply(total, widening=Widening(run=record.run, factors=factors, starts=starts))
        else:
            total = _add_scaled(total, multiply(_starting_dots(panels, x, stride, total.rows, group, record)), factors)
    return total


@primitive
def _multiply_minimums(
    total: Vec,
    panels: Panels,
    stage: Ptr | None,
    x: Ptr,
    stride: int,
    block: Any,
    span: Any,
    format: WeightFormat,
    record: BlockRecord,
) -> Vec:
    """Adds the sub-scales of a span's minimums, each times the sum of its group's activations."""
    sources = spans_of(panels, stage, block, span, format, record)
    for index in range(SPAN // record.group):
        columns = split_lanes(join_lanes([source.minimum_factors(index) for source in sources]), register_lanes())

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
def _blocks_in(w: Weight) -> int:
    return (w.padded_k + w.format.block - 1) // w.format.block


@inline
def _spans_in(w: Weight, block: int) -> int:
    return min(w.format.block, w.padded_k - block * w.format.block) // SPAN


@inline
def _multiply_block(
    x: Inputs,
    records: Ptr,
    w: Weight,
    panels: Panels,
    stage: Ptr | None,
    block: int,
    rows: Const,
    ahead: int,
    step: int,
) -> int:
    """Adds one super-block's products to the sums. Returns how far the prefetching has come, by `step` for each."""
    share = SPAN // w.step * step
    if x.record.sums_integers:
        total = _starting_dots(panels, records, x.stride, rows, 0, x.record)
    else:
        total = filled(0, F32, panels, rows)
    for span in range(_spans_in(w, block)):
        prefetch_codes(panels, rows, ahead, SPAN // w.step * w.step_bytes, share)
        total = _multiply_span(total, panels, stage, records, x.stride, block, span, w.format, x.record)
        ahead += share
    _add_block(panels, total, records + x.record.scale_at, x.stride, block, w.format, False)
    if w.format.minimum:
        offsets = filled(0, F32, panels, rows)
        for span in range(_spans_in(w, block)):
            offsets = _multiply_minimums(offsets, panels, stage, records, x.stride, block, span, w.format, x.record)
        _add_block(panels, offsets, records + x.record.scale_at, x.stride, block, w.format, True)
    return ahead


@inline
def super_block_tile(
    x: Inputs, records: Ptr, w: Weight, panels: Panels, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies staged rows of `BlockRecord`s by the panels."""
    store_sums(panels, filled(0, F32, panels, rows))
    for block in range(_blocks_in(w)):
        ahead = _multiply_block(x, records + block * x.block_stride, w, panels, None, block, rows, ahead, prefetch_step)


@routine
def super_block_tiles(
    x: Inputs, records: Ptr, w: Weight, panels: Panels, count: int, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies `count` rows, in whole tiles of `rows`, and unpacks each super-block only once for all of them."""
    stage = new_stage(panels, w.format)
    for row in range(0, count, rows):
        store_sums(offset_sums(panels, row), filled(0, F32, panels, rows))
    for block in range(_blocks_in(w)):
        for span in range(_spans_in(w, block)):
            stage_span(stage, panels, block, span, w.format, x.record)
        for row in range(0, count, rows):
            at = records + row * x.stride + block * x.block_stride
            ahead = _multiply_block(x, at, w, offset_sums(panels, row), stage, block, rows, ahead, prefetch_step)
