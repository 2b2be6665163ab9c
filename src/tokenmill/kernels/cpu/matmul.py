"""The matrix product: one skeleton for every weight format, with its bias, activation, gate and residual.

A task takes a block of input rows and a run of panels. Each panel stays in the first-level cache while tiles of rows
pass over it. A single row is bound by memory instead, and a core draws more of that from two streams than from one. So
panels go in pairs: with the gate's, or else with the one half a run further on.
"""

from typing import NamedTuple

import torch

from ...formats import PANEL, PackedWeight, QuantizedRows, WeightFormat
from ...formats.memory import round_up
from .activation import activate
from .quantize import quantize_rows
from .rows import Rows, Share, convert_row, row_at, rows_for, rows_of
from .runtime import Kernel, empty, host_step, settings
from .simd import F32, Buffer, Const, Ptr, Target, Vec, dot_offset, inline, load, load_part, routine, store_part, view
from .tiles import Inputs, byte_tile_rows, float_tile_rows, panel_of, tile
from .weights import Weight

_PREFETCH_BYTES = 1024  # how far ahead a single pass over the weights fetches
_INPUT_BLOCK_BYTES = 192 << 10  # a block of input rows stays in the second-level cache
_ROUNDS = 2


class _Runs(NamedTuple):
    """How panels are dealt. Starting a run stalls on memory, so runs are few: long ones first, short ones to even out.

    Each round cuts three quarters of the remaining panels into `each` runs, and the last round all of them.
    """

    panels: int
    rounds: int
    each: int


class _Product(NamedTuple):
    row_share: Share
    runs: _Runs
    columns: int
    x: Inputs
    weight: Weight
    bias: Buffer
    gate: Weight | None
    gate_bias: Buffer
    activation: str | None
    residual: Rows | None
    out: Rows
    tile_rows: Const


@inline
def _run_of(runs: _Runs, index: int) -> tuple[int, int]:
    round, part = index // runs.each, index % runs.each
    left = runs.panels >> 2 * round
    size = left if round == runs.rounds - 1 else left - (left >> 2)
    start = runs.panels - left
    return start + size * part // runs.each, start + size * (part + 1) // runs.each


@routine
def _panel(x: Inputs, w: Weight, index: int, first: int, count: int, tall: Const, sums: Ptr) -> None:
    """sums[count, PANEL] = the product of `count` rows with one panel.

    One pass fetches a little ahead of itself. Several passes share the fetching of the next panel, and so keep memory
    busy throughout.
    """
    passes, size = count // tall + count % tall // 2 + count % tall % 2, w.depth // w.step * w.step_bytes
    ahead, pace = size if passes > 1 else _PREFETCH_BYTES, (w.step_bytes + passes - 1) // passes
    row = 0
    while row < count:
        panels = (panel_of(w, index, sums + row * PANEL),)
        if count - row >= tall:
            tile(x, w, panels, first + row, tall, ahead, pace)
            row += tall
        elif count - row >= 2:
            tile(x, w, panels, first + row, 2, ahead, pace)
            row += 2
        else:
            tile(x, w, panels, first + row, 1, ahead, pace)
            row += 1
        ahead += size // passes


@inline
def _pair(a: _Product, index: int, other: Weight, other_index: int, first: int, count: int, sums: Ptr) -> None:
    """sums[2, count, PANEL], for a panel of the weight and one of `other`."""
    if count == 1:
        panels = panel_of(a.weight, index, sums), panel_of(other, other_index, sums + PANEL)
        tile(a.x, a.weight, panels, first, 1, _PREFETCH_BYTES, a.weight.step_bytes)
    else:
        _panel(a.x, a.weight, index, first, count, a.tile_rows, sums)
        _panel(a.x, other, other_index, first, count, a.tile_rows, sums + count * PANEL)


@inline
def _biased(sums: Ptr, bias: Buffer, column: int, count: int) -> Vec:
    y = load(sums, PANEL)
    return y if bias is None else y + load_part(bias + column, PANEL, count)


@routine
def _finish(a: _Product, index: int, first: int, count: int, sums: Ptr) -> None:
    column = index * PANEL
    left = a.columns - column
    for row in range(count):
        y = _biased(sums + row * PANEL, a.bias, column, left)
        if a.gate is not None:
            y *= activate(_biased(sums + (count + row) * PANEL, a.gate_bias, column, left), a.activation)
        else:
            y = activate(y, a.activation)
        if a.residual is not None:
            y += load_part(row_at(a.residual, first + row) + column, PANEL, left)
        store_part(row_at(a.out, first + row) + column, y, left)


@Kernel
def multiply(a: _Product, task: int, scratch: Ptr) -> None:
    blocks = (a.row_share.rows + a.row_share.each - 1) // a.row_share.each
    first = task % blocks * a.row_share.each
    count, sums = min(a.row_share.each, a.row_share.rows - first), view(scratch, F32)
    start, stop = _run_of(a.runs, task // blocks)
    if a.gate is not None:
        for index in range(start, stop):
            _pair(a, index, a.gate, index, first, count, sums)
            _finish(a, index, first, count, sums)
        return
    half = (stop - start) // 2
    for index in range(start, start + half):
        _pair(a, index, a.weight, index + half, first, count, sums)
        _finish(a, index, first, count, sums)
        _finish(a, index + half, first, count, sums + count * PANEL)
    if start + 2 * half < stop:
        _panel(a.x, a.weight, stop - 1, first, count, a.tile_rows, sums)
        _finish(a, stop - 1, first, count, sums)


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


def _prepare(x: torch.Tensor | QuantizedRows, weight: PackedWeight, target: Target) -> Inputs:
    """The input in the form that the weight's tile reads."""
    if weight.format.bits and weight.group and isinstance(x, torch.Tensor):
        values, x = x, QuantizedRows.empty(x.shape, x.dtype, weight.group, empty)
        quantize_rows(values, None, x)
    if isinstance(x, QuantizedRows):
        return Inputs(rows_of(x.data), rows_of(x.statistics), dot_offset(target, weight.format.bits))
    if x.dtype != torch.float32 or x.shape[1] != weight.padded_width:
        values, x, share = x, empty((len(x), weight.padded_width), torch.float32), Share.of(*x.shape)
        widen.launch(share.tasks, _Widen(share, values.shape[1], rows_of(values), rows_of(x)))
    return Inputs(rows_of(x), None, 0)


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
    blocks = round_up(blocks, threads) if blocks > threads else blocks
    row_share = Share(rows, -(-rows // (blocks * tall)) * tall)
    runs = _Runs(weight.data.shape[0], _ROUNDS + (rows >= tall), -(-threads // row_share.tasks))
    arguments = _Product(
        row_share,
        runs,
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
    multiply.launch(row_share.tasks * runs.rounds * runs.each, arguments, 2 * row_share.each * PANEL * 4)
