"""The matrix product: one skeleton for every weight format, with its bias, activation, gate and residual.

A task takes a block of input rows and a run of panels. Each panel stays in the first-level cache while tiles of rows
pass over it. A single row is bound by memory instead, and a core draws more of that from two streams than from one. So
panels go in pairs: with the gate's, or else with the one half a run further on.
"""

from typing import NamedTuple

import torch

from ...formats import PANEL, PackedWeight, QuantizedRows, WeightFormat
from ...formats.memory import round_up
from .activation import activated
from .quantize import quantize_rows
from .rows import Rows, Share, convert_row, row_at, rows_for, rows_of
from .runtime import Kernel, claim, empty, host_step, settings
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
    rows: int
    block_rows: int
    runs: _Runs
    columns: int
    x: Inputs
    weight: Weight
    bias: Buffer  # [experts, columns]
    gate: Weight | None
    gate_bias: Buffer
    activation: str | None
    residual: Rows | None
    out: Rows
    tile_rows: Const
    offsets: Buffer  # where each expert's rows start; None if there is one weight for all
    experts: int


@inline
def _run_of(runs: _Runs, index: int, origin: int) -> tuple[int, int]:
    round, part = index // runs.each, index % runs.each
    left = runs.panels >> 2 * round
    size = left if round == runs.rounds - 1 else left - (left >> 2)
    start = origin + runs.panels - left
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
def _finish(a: _Product, expert: int, index: int, first: int, count: int, sums: Ptr) -> None:
    column = (index - expert * a.runs.panels) * PANEL
    left, bias_at = a.columns - column, expert * a.columns + column
    for row in range(count):
        y = _biased(sums + row * PANEL, a.bias, bias_at, left)
        if a.gate is not None:
            y *= activated(_biased(sums + (count + row) * PANEL, a.gate_bias, bias_at, left), a.activation)
        else:
            y = activated(y, a.activation)
        if a.residual is not None:
            y += load_part(row_at(a.residual, first + row) + column, PANEL, left)
        store_part(row_at(a.out, first + row) + column, y, left)


@routine
def _multiply_piece(a: _Product, expert: int, first_row: int, rows: int, piece: int, sums: Ptr) -> None:
    """One block of an expert's rows, times one run of its panels."""
    blocks = (rows + a.block_rows - 1) // a.block_rows
    skipped = piece % blocks * a.block_rows
    first, count = first_row + skipped, min(a.block_rows, rows - skipped)
    start, stop = _run_of(a.runs, piece // blocks, expert * a.runs.panels)
    if a.gate is not None:
        for index in range(start, stop):
            _pair(a, index, a.gate, index, first, count, sums)
            _finish(a, expert, index, first, count, sums)
        return
    half = (stop - start) // 2
    for index in range(start, start + half):
        _pair(a, index, a.weight, index + half, first, count, sums)
        _finish(a, expert, index, first, count, sums)
        _finish(a, expert, index + half, first, count, sums + count * PANEL)
    if start + 2 * half < stop:
        _panel(a.x, a.weight, stop - 1, first, count, a.tile_rows, sums)
        _finish(a, expert, stop - 1, first, count, sums)


@Kernel
def multiply(a: _Product, task: int, scratch: Ptr) -> None:
    if a.offsets is None:
        _multiply_piece(a, 0, 0, a.rows, task, view(scratch, F32))
        return
    piece, passed = claim(a), 0
    for expert in range(a.experts):
        rows = a.offsets[expert + 1] - a.offsets[expert]
        pieces = (rows + a.block_rows - 1) // a.block_rows * a.runs.rounds * a.runs.each
        while piece < passed + pieces:
            _multiply_piece(a, expert, a.offsets[expert], rows, piece - passed, view(scratch, F32))
            piece = claim(a)
        passed += pieces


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
    offsets: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    rows, columns = out.shape
    if rows == 0:
        return
    weight, gate = _packed(weight), None if gate is None else _packed(gate)
    target, threads = settings().target, settings().threads
    inputs = _prepare(x, weight, target)
    tall = byte_tile_rows(target) if weight.format.bits else float_tile_rows(target)
    most_rows = min(max(_INPUT_BLOCK_BYTES // (weight.padded_width * inputs.values.data.element_size()), 4 * tall), 256)
    experts = 1 if offsets is None else offsets.shape[0] - 1
    panels, blocks = weight.data.shape[0] // experts, -(-rows // most_rows)
    if offsets is None:
        block_rows = round_up(-(-rows // (round_up(blocks, threads) if blocks > threads else blocks)), tall)
        blocks = -(-rows // block_rows)
        runs = _Runs(panels, _ROUNDS + (rows >= tall), -(-threads // blocks))
        tasks = blocks * runs.rounds * runs.each
    else:  # how rows fall to experts is known only to the kernel
        block_rows, runs, tasks = (
            round_up(most_rows, tall),
            _Runs(panels, 1, -(-4 * threads // min(experts, rows))),
            threads,
        )
    weights = Weight.of(weight), bias, Weight.of(gate) if gate else None, gate_bias
    arguments = _Product(
        rows,
        block_rows,
        runs,
        columns,
        inputs,
        *weights,
        activation,
        rows_of(residual),
        rows_of(out),
        tall,
        offsets,
        experts,
    )
    multiply.launch(tasks, arguments, 2 * block_rows * PANEL * 4)
