"""The matmul's microkernels: a few input rows against one panel of weights, or two side by side.

Every output is summed in order of input by a single lane, so it depends on no other row and on no tile's shape.
"""

from collections.abc import Iterator
from typing import Any

from ....formats import PANEL, SPAN, WeightFormat
from ....formats.codec import STEP
from ..rows import row_at
from ..simd import (
    BF16,
    F32,
    U32,
    Const,
    Ptr,
    Target,
    Vec,
    add_outer,
    bitcast,
    cast,
    current_target,
    divide,
    dot_bytes,
    dot_pairs,
    fma,
    inline,
    join_lanes,
    load,
    local,
    primitive,
    register_lanes,
    routine,
    split_lanes,
    split_rows,
    store,
    view,
)
from .decoding import dequantize_byte, dot_form, load_dot_bytes, load_levels, load_scales, scale_line, span_at
from .panels import (
    Inputs,
    Panels,
    broadcast,
    filled,
    load_sums,
    offset_sums,
    prefetch_codes,
    prefetch_panels,
    prefetch_scales,
    starting_dots,
    store_sums,
)
from .super_blocks import super_block_tile
from .weights import Weight, group_size

_STAGED_INPUTS = 128  # of dequantised weights, which stay in the first-level cache


def float_tile(target: Target) -> tuple[int, int]:
    """Returns the (rows, panels) of a register tile whose sums fill up to three quarters of the registers."""
    vectors = target.registers * 3 // 4 * target.lanes // PANEL
    if target.lanes == 4:  # of NEON's 32 registers, a line of bfloat16 takes 8 to widen, and an input one more
        vectors = min(vectors, 5)
    return (vectors // 2, 2) if vectors > 12 else (vectors, 1)


def byte_tile(target: Target) -> tuple[int, int]:
    """Returns the (rows, panels) of a tile whose sums fill half of the registers. Unpacking codes needs the rest."""
    vectors = target.registers // 2 * target.lanes // PANEL
    return (vectors // 2, 2) if vectors > 8 else (vectors, 1)


def _multiply_floats(total: Vec, weights: Vec, x: Ptr, stride: int) -> Vec:
    """Adds the products of one input or, if those are bfloat16, of a pair."""
    word, multiply_add = (U32, dot_pairs) if x.dtype == BF16 else (F32, fma)
    columns = split_lanes(weights, register_lanes())
    return add_outer(total, lambda row: load(view(x + row * stride, word), 1), columns.__getitem__, multiply_add)


@primitive
def _multiply_line(total: Vec, panels: Panels, x: Ptr, stride: int, k: int, inputs: int) -> Vec:
    starts = [lines + k * PANEL for lines, *_ in panels]
    if inputs == 1:
        weights = [join_lanes([load(line, PANEL) for line in starts])]
    else:
        pairs = join_lanes([load(view(line, U32), PANEL) for line in starts])
        if x.dtype == BF16:
            return _multiply_floats(total, pairs, x + k, stride)
        weights = [bitcast(pairs << 16, F32), bitcast(pairs & 0xFFFF0000, F32)]
    for i, w in enumerate(weights):
        total = _multiply_floats(total, w, x + k + i, stride)
    return total


@inline
def _float_tile(x: Inputs, values: Ptr, w: Weight, panels: Panels, rows: Const, ahead: int, prefetch_step: int) -> None:
    total = filled(0, F32, panels, rows)
    for k in range(0, w.padded_k, w.step):
        prefetch_panels(panels, ahead, 1)
        total = _multiply_line(total, panels, values, x.stride, k, w.step)
        ahead += prefetch_step
    store_sums(panels, total)


def _levels(panels: Panels, k: Any, format: WeightFormat) -> Vec:
    return join_lanes([load_levels(span_at(lines, k, format), (k & 31) >> 2, format, PANEL) for lines, *_ in panels])


def _dequantized(panels: Panels, k: Any, group: Any, format: WeightFormat) -> Iterator[Vec]:
    """Yields the float32 weights of each input in one step of codes."""
    words = _levels(panels, k, format)
    scales = join_lanes([load_scales(panel[1], group, format) for panel in panels])
    for byte in range(STEP):
        w = dequantize_byte(words, byte, format) * scales
        yield w + join_lanes([load_scales(panel[2], group, format) for panel in panels]) if format.minimum else w


@primitive
def _multiply_dequantized(
    total: Vec, panels: Panels, x: Ptr, stride: int, k: Any, group: int, format: WeightFormat
) -> Vec:
    """Adds the products of float inputs with one step of codes, which become floats in registers.

    Every level is exact in bfloat16, so inputs of that type take them in pairs, and leave the scales for later.
    """
    if x.dtype == BF16:
        words = _levels(panels, k, format)
        for byte in range(0, STEP, 2):
            low, high = (bitcast(dequantize_byte(words, byte + i, format), U32) for i in (0, 1))
            total = _multiply_floats(total, low >> 16 | high, x + k + byte, stride)
        return total
    for byte, w in enumerate(_dequantized(panels, k, group, format)):
        total = _multiply_floats(total, w, x + k + byte, stride)
    return total


@primitive
def _add_scaled(panels: Panels, total: Vec, group: int, format: WeightFormat) -> None:
    for (_, scales, _, sums), part in zip(panels, split_lanes(total, PANEL), strict=True):
        w_scales = load_scales(scales, group, format)
        for row, one in enumerate(split_rows(part)):
            store(sums + row * PANEL, fma(one, w_scales, load(sums + row * PANEL, PANEL)))


@inline
def _weight_only_tile(
    x: Inputs, values: Ptr, w: Weight, panels: Panels, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies float activations by quantised weights, which it dequantises in registers (as in W4A16)."""
    total = filled(0, F32, panels, rows)
    store_sums(panels, total)
    for group in range(w.groups):
        for k in range(group * group_size(w), (group + 1) * group_size(w), STEP):
            prefetch_panels(panels, ahead + k * prefetch_step // w.step, 1)
            total = _multiply_dequantized(total, panels, values, x.stride, k, group, w.format)
        if values.dtype == BF16:
            _add_scaled(panels, total, group, w.format)
            total = filled(0, F32, panels, rows)
    if values.dtype != BF16:
        store_sums(panels, total)


@primitive
def _new_stage(panels: Panels) -> Ptr:
    return local(F32, _STAGED_INPUTS * PANEL * len(panels))


@primitive
def _stage_step(stage: Ptr, index: Any, panels: Panels, k: Any, group: Any, format: WeightFormat) -> None:
    for byte, w in enumerate(_dequantized(panels, k, group, format)):
        store(stage + (index + byte) * w.lanes, w)


@primitive
def _multiply_staged(total: Vec, stage: Ptr, x: Ptr, stride: int, index: Any) -> Vec:
    return _multiply_floats(total, load(stage + index * total.lanes, total.lanes), x + index, stride)


@routine
def weight_only_tiles(
    x: Inputs, values: Ptr, w: Weight, panels: Panels, count: int, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Does `_weight_only_tile` for `count` rows of float32, in whole tiles, and dequantises each weight only once."""
    stage = _new_stage(panels)
    for row in range(0, count, rows):
        store_sums(offset_sums(panels, row), filled(0, F32, panels, rows))
    for first in range(0, w.padded_k, _STAGED_INPUTS):
        inputs = min(_STAGED_INPUTS, w.padded_k - first)
        for i in range(0, inputs, STEP):
            _stage_step(stage, i, panels, first + i, divide(first + i, group_size(w))[0], w.format)
        for row in range(0, count, rows):
            share = inputs // w.step * prefetch_step
            prefetch_codes(panels, rows, ahead, w.step_bytes, share)
            ahead += share
            total = load_sums(offset_sums(panels, row), rows)
            for i in range(inputs):
                total = _multiply_staged(total, stage, values + row * x.stride + first, x.stride, i)
            store_sums(offset_sums(panels, row), total)


@primitive
def _multiply_codes(dots: Vec, panels: Panels, x: Ptr, stride: int, k: Any, format: WeightFormat, inputs: int) -> Vec:
    """Adds the products of `inputs` inputs from the k-th on: a span, or half of one."""
    spans = [span_at(lines, k, format) for lines, *_ in panels]
    first = 0 if inputs == SPAN else (k & 16) >> 2

    def weights(step: int) -> Vec:
        return join_lanes([load_dot_bytes(span, first + step, format) for span in spans])

    rows = [x + k + row * stride for row in range(dots.rows)]
    return dot_bytes(dots, weights, rows, inputs // STEP, dot_form(format, current_target()).bits)


def _prefetch_and_load_scales(scales: Ptr | None, group: int, format: WeightFormat) -> Any:
    if scales is None:
        return None
    prefetch_scales(scale_line(scales, group, format))
    return load_scales(scales, group, format)


@primitive
def group_factors(panels: Panels, group: int, format: WeightFormat) -> Any:
    """Returns a group's float32 scales, and its minimums or None, for each panel."""
    return tuple(tuple(_prefetch_and_load_scales(stream, group, format) for stream in panel[1:3]) for panel in panels)


@primitive
def add_group(panels: Panels, dots: Vec, statistics: Ptr, stride: int, factors: Any, format: WeightFormat) -> None:
    """Scales a group's integer sums and adds them to the float ones, which stay in memory to spare registers."""
    zero = dot_form(format, current_target()).zero
    for row, row_dots in enumerate(split_rows(dots)):
        x_scale, x_sum = (load(statistics + row * stride + i, 1) for i in (0, 1))
        x_zero = broadcast(x_sum, PANEL) * -zero if zero else 0.0
        for (*_, sums), (w_scales, w_minimums), part in zip(panels, factors, split_lanes(row_dots, PANEL), strict=True):
            products = fma(cast(part, F32), x_scale, x_zero) if zero else cast(part, F32) * x_scale
            total = fma(products, w_scales, load(sums + row * PANEL, PANEL))
            store(sums + row * PANEL, total if w_minimums is None else fma(x_sum, w_minimums, total))


@inline
def _multiply_group(
    x: Inputs, codes: Ptr, statistics: Ptr, w: Weight, panels: Panels, rows: Const, group: int, ahead: int, share: int
) -> int:
    """Adds one group's products to the sums. Returns how far the prefetching has come."""
    dots = starting_dots(panels, statistics, x.statistics.stride, rows, x.offset)
    for i in range(0, group_size(w), w.step):
        prefetch_codes(panels, rows, ahead, w.step_bytes, share)
        dots = _multiply_codes(dots, panels, codes, x.stride, group * group_size(w) + i, w.format, w.step)
        ahead += share
    add_group(panels, dots, statistics, x.statistics.stride, group_factors(panels, group, w.format), w.format)
    return ahead


@inline
def _integer_tile(
    x: Inputs, codes: Ptr, w: Weight, panels: Panels, row: int, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies int8 activations by integer weights with byte dot products, a group at a time (W8A8, W4A8)."""
    statistics = row_at(x.statistics, row)
    store_sums(panels, filled(0, F32, panels, rows))
    if w.step < SPAN and w.format.bits % 2 == 1:  # taken by the span, a plane of one bit has constant shifts
        for span in range(w.groups >> 1):
            ahead = _multiply_group(x, codes, statistics, w, panels, rows, 2 * span, ahead, prefetch_step)
            ahead = _multiply_group(x, codes, statistics + 3, w, panels, rows, 2 * span + 1, ahead, prefetch_step)
            statistics += 6
    else:
        for group in range(w.groups):
            ahead = _multiply_group(x, codes, statistics, w, panels, rows, group, ahead, prefetch_step)
            statistics += 3


@routine
def microkernel(
    x: Inputs, values: Ptr, w: Weight, panels: Panels, row: int, rows: Const, ahead: int, prefetch_step: int
) -> None:
    """Multiplies `rows` input rows by the panels, into their sums. `values` points to input row `row`.

    It prefetches weights from `ahead` bytes into each panel, and moves that on by `prefetch_step` at every step.
    """
    if w.format.bits == 0:
        _float_tile(x, values, w, panels, rows, ahead, prefetch_step)
    elif x.statistics is None:
        _weight_only_tile(x, values, w, panels, rows, ahead, prefetch_step)
    elif x.record is not None:
        super_block_tile(x, values, w, panels, rows, ahead, prefetch_step)
    else:
        _integer_tile(x, values, w, panels, row, rows, ahead, prefetch_step)
