"""The matrix product: one skeleton for every weight format, with its bias, activation, gate and residual.

A task takes a block of input rows and a run of panels. Each panel stays in the first-level cache while tiles of rows
pass over it. Every output is summed in order of input by a single lane, so it depends on no other row and no tiling.
"""

from typing import Any, NamedTuple

import torch

from ...formats import PANEL, SPAN, PackedWeight, QuantizedRows, WeightFormat
from ...formats.weights import STEP
from .activation import activate
from .quantize import quantize_rows
from .rows import Rows, Share, convert_row, row_at, rows_for, rows_of
from .runtime import Kernel, empty, host_step, settings
from .simd import (
    F32,
    I32,
    U32,
    Buffer,
    Const,
    Ptr,
    Target,
    Vec,
    bitcast,
    cast,
    dot_bytes,
    dot_offset,
    fma,
    full,
    inline,
    load,
    load_part,
    prefetch,
    primitive,
    routine,
    store,
    store_part,
    view,
)
from .weights import LINE, Weight, group_size, load_codes

_PREFETCH_BYTES = 2048  # how far ahead a single pass over the weights fetches
_INPUT_BLOCK_BYTES = 192 << 10  # a block of input rows stays in the second-level cache
_TASKS_PER_THREAD = 8


class _Inputs(NamedTuple):
    values: Rows  # float32, or int8 codes
    statistics: Rows | None
    offset: Const  # what this target's byte dot product adds to each weight code


class _Product(NamedTuple):
    row_share: Share
    panel_share: Share
    columns: int
    x: _Inputs
    weight: Weight
    bias: Buffer | None
    gate: Weight | None
    gate_bias: Buffer | None
    activation: str | None
    residual: Rows | None
    out: Rows
    tile_rows: Const


def float_tile_rows(target: Target) -> int:
    """Rows of a float32 tile one panel wide whose sums fill three quarters of the registers."""
    return min(target.registers * 3 // 4 * target.lanes // PANEL, 12)


def byte_tile_rows(target: Target) -> int:
    return min(target.registers // 2 * target.lanes // PANEL, 8)


@primitive
def _multiply_line(total: Vec, line: Ptr, x: Ptr, stride: int, inputs: int) -> Vec:
    if inputs == 1:
        return fma(load(x, 1, total.rows, stride), load(line, PANEL), total)
    pairs = load(view(line, U32), PANEL)
    total = fma(load(x, 1, total.rows, stride), bitcast(pairs << 16, F32), total)
    return fma(load(x + 1, 1, total.rows, stride), bitcast(pairs & 0xFFFF0000, F32), total)


@inline
def _float_tile(x: _Inputs, w: Weight, panel: int, row: int, rows: Const, ahead: Ptr, pace: int) -> Vec:
    line, values = row_at(w.panels, panel), row_at(x.values, row)
    total = full(0, F32, PANEL, rows)
    for k in range(0, w.depth, w.step):
        prefetch(ahead)
        total = _multiply_line(total, line, values + k, x.values.stride, w.step)
        line += PANEL * w.step
        ahead += pace
    return total


@primitive
def _multiply_codes(dots: Vec, panel: Ptr, x: Ptr, stride: int, k: Any, bits: int, inputs: int) -> Vec:
    """Adds the products of `inputs` inputs from the k-th on: a span, or half of one."""
    span = panel + (k >> 5) * (bits * LINE)
    first = 0 if inputs == SPAN else (k & 16) >> 2
    rows = [x + k + row * stride for row in range(dots.rows)]
    return dot_bytes(dots, lambda step: load_codes(span, first + step, bits, PANEL), rows, inputs // STEP, bits)


@inline
def _quantized_tile(x: _Inputs, w: Weight, panel: int, row: int, rows: Const, ahead: Ptr, pace: int) -> Vec:
    lines, codes, statistics = row_at(w.panels, panel), row_at(x.values, row), row_at(x.statistics, row)
    total = full(0, F32, PANEL, rows)
    for group in range(w.groups):
        if x.offset:  # taken out in integers, so that it costs no precision
            code_sums = load(statistics + 3 * group + 2, 1, rows, x.statistics.stride)
            dots = full(cast(code_sums, I32) * -x.offset, I32, PANEL, rows)
        else:
            dots = full(0, I32, PANEL, rows)
        for k in range(0, group_size(w), w.step):
            prefetch(ahead, w.step * PANEL * w.format.bits // 8)
            dots = _multiply_codes(
                dots, lines, codes, x.values.stride, group * group_size(w) + k, w.format.bits, w.step
            )
            ahead += pace
        at = (panel * w.groups + group) * PANEL
        prefetch(w.scales + at + 16 * PANEL)
        x_scales = load(statistics + 3 * group, 1, rows, x.statistics.stride)
        x_sums = load(statistics + 3 * group + 1, 1, rows, x.statistics.stride)
        if w.format.zero:
            products = fma(cast(dots, F32), x_scales, full(x_sums, F32, PANEL, rows) * -w.format.zero)
        else:
            products = cast(dots, F32) * x_scales
        total = fma(products, load(w.scales + at, PANEL), total)
        if w.minimums is not None:
            total = fma(x_sums, load(w.minimums + at, PANEL), total)
    return total


@routine
def _tile(x: _Inputs, w: Weight, panel: int, row: int, rows: Const, ahead: Ptr, pace: int, sums: Ptr) -> None:
    if w.format.bits is None:
        store(sums, _float_tile(x, w, panel, row, rows, ahead, pace), PANEL)
    else:
        store(sums, _quantized_tile(x, w, panel, row, rows, ahead, pace), PANEL)


@inline
def _panel(x: _Inputs, w: Weight, panel: int, first: int, count: int, tall: Const, sums: Ptr) -> None:
    """sums[count, PANEL] = the product of `count` rows with one panel.

    One pass fetches a little ahead of itself. Several passes share the fetching of the next panel, and so keep memory
    busy throughout.
    """
    passes = count // tall + count % tall // 2 + count % tall % 2
    ahead = row_at(w.panels, panel) + (w.panels.stride if passes > 1 else _PREFETCH_BYTES // w.panels.data.dtype.size)
    pace = (w.step * PANEL * (w.format.bits or 8) // 8 + passes - 1) // passes
    row = 0
    while row < count:
        if count - row >= tall:
            _tile(x, w, panel, first + row, tall, ahead, pace, sums + row * PANEL)
            row += tall
        elif count - row >= 2:
            _tile(x, w, panel, first + row, 2, ahead, pace, sums + row * PANEL)
            row += 2
        else:
            _tile(x, w, panel, first + row, 1, ahead, pace, sums + row * PANEL)
            row += 1
        ahead += w.panels.stride // passes


@inline
def _biased(sums: Ptr, bias: Buffer | None, column: int, count: int) -> Vec:
    y = load(sums, PANEL)
    return y if bias is None else y + load_part(bias + column, PANEL, count)


@Kernel
def multiply(a: _Product, task: int, scratch: Ptr) -> None:
    runs = (a.panel_share.rows + a.panel_share.each - 1) // a.panel_share.each
    first = task // runs * a.row_share.each
    count = min(a.row_share.each, a.row_share.rows - first)
    sums = view(scratch, F32)
    gate_sums = sums + count * PANEL
    for panel in rows_for(a.panel_share, task % runs):
        _panel(a.x, a.weight, panel, first, count, a.tile_rows, sums)
        if a.gate is not None:
            _panel(a.x, a.gate, panel, first, count, a.tile_rows, gate_sums)
        column = panel * PANEL
        left = a.columns - column
        for row in range(count):
            y = _biased(sums + row * PANEL, a.bias, column, left)
            if a.gate is not None:
                y *= activate(_biased(gate_sums + row * PANEL, a.gate_bias, column, left), a.activation)
            else:
                y = activate(y, a.activation)
            if a.residual is not None:
                y += load_part(row_at(a.residual, first + row) + column, PANEL, left)
            store_part(row_at(a.out, first + row) + column, y, left)


class _Widen(NamedTuple):
    share: Share
    width: int
    x: Rows
    out: Rows


@Kernel
def widen(a: _Widen, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        row_at(a.out, row)[a.out.stride - 1] = 0  # the padding, if there is any
        convert_row(row_at(a.out, row), row_at(a.x, row), a.width)


def _prepare(x: torch.Tensor | QuantizedRows, weight: PackedWeight, target: Target) -> _Inputs:
    """The input in the form that the weight's tile reads."""
    if weight.format.bits and weight.group and isinstance(x, torch.Tensor):
        values, x = x, QuantizedRows.empty(x.shape, x.dtype, weight.group, empty)
        quantize_rows(values, None, x)
    if isinstance(x, QuantizedRows):
        return _Inputs(rows_of(x.data), rows_of(x.statistics), dot_offset(target, weight.format.bits))
    if x.dtype != torch.float32 or x.shape[1] != weight.padded_width:
        values, x, share = x, empty((len(x), weight.padded_width), torch.float32), Share.of(*x.shape)
        widen.launch(share.tasks, _Widen(share, values.shape[1], rows_of(values), rows_of(x)))
    return _Inputs(rows_of(x), None, 0)


def _packed(weight: torch.Tensor | PackedWeight) -> PackedWeight:
    if isinstance(weight, PackedWeight):
        return weight
    format, (rows, width) = WeightFormat(weight.dtype), weight.shape
    shape = -(-rows // PANEL), -(-width // format.inputs_per_line), PANEL, format.inputs_per_line
    packed = PackedWeight(format, (rows, width), empty(shape, weight.dtype))

    def fill() -> None:
        packed.data[-1].zero_()  # the rows that pad the last panel
        packed.set_values(weight.detach())

    host_step(fill)
    return packed


def linear(
    x: torch.Tensor | QuantizedRows,
    weight: torch.Tensor | PackedWeight,
    bias: torch.Tensor | None,
    gate: torch.Tensor | PackedWeight | None,
    gate_bias: torch.Tensor | None,
    activation: str | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows, columns = out.shape
    if rows == 0:
        return
    weight, gate = _packed(weight), None if gate is None else _packed(gate)
    target, threads = settings().target, settings().threads
    inputs = _prepare(x, weight, target)
    tall = byte_tile_rows(target) if weight.format.bits else float_tile_rows(target)
    row_bytes = weight.padded_width * inputs.values.data.element_size()
    blocks = -(-rows // min(max(_INPUT_BLOCK_BYTES // row_bytes, 4 * tall), 256))
    row_share = Share(rows, -(-rows // (blocks * tall)) * tall)
    panels = weight.data.shape[0]
    panel_share = Share(panels, -(-panels // -(-_TASKS_PER_THREAD * threads // row_share.tasks)))
    arguments = _Product(
        row_share,
        panel_share,
        columns,
        inputs,
        Weight.of(weight),
        bias,
        Weight.of(gate) if gate else None,
        gate_bias,
        activation,
        rows_of(residual),
        rows_of(out),
        tall,
    )
    multiply.launch(row_share.tasks * panel_share.tasks, arguments, 2 * row_share.each * PANEL * 4)
