"""The kernel that computes one tile of a matmul.

Codes go to the tensor cores as they are, a step of inputs at a time. No step spans two groups, so scales multiply the
step's sums and nothing is rounded on the way. Scales that cover a whole row wait until the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..runtime import View, address, count_of, find_tile, store
from ..tensor_cores import dot
from .epilogue import Output, apply_epilogue
from .operands import Operand, read_scales, read_tile


class Tile(NamedTuple):
    BLOCK_M: Any
    BLOCK_N: Any
    BLOCK_K: Any  # inputs in a step
    STEPS: Any  # in one iteration of the loop, whose loads are pipelined together
    STAGES: Any
    OPERAND: Any  # a type that holds both operands exactly
    STEPWISE: Any  # whether anything must be done to a step's sums


class Sizes(NamedTuple):
    rows: int  # as `varying` passes them
    columns: int
    k: int
    k_per_split: int  # inputs for each split
    experts: int


@triton.jit
def _converted(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if x.dtype != TYPE and (x.dtype == tl.float8e4nv or tl.float8e4nv == TYPE):
        x = x.to(tl.float16)
    return x.to(TYPE)


@triton.jit
def _step(
    sums: tl.tensor,
    inputs: tl.tensor,
    input_scales: tl.tensor | None,
    w: Operand,
    expert: tl.tensor,
    outputs: tl.tensor,
    start: tl.tensor,
    sizes: Sizes,
    tile: Tile,
) -> tl.tensor:
    """Adds the matmul of one step of inputs to `sums`, with the scales and minimums of its group if it has any."""
    col_mask = outputs < sizes.columns
    codes = read_tile(w, expert, outputs[:, None], col_mask[:, None], start, sizes.k, tile.BLOCK_K)
    weights = tl.trans(_converted(codes, tile.OPERAND))
    if tile.STEPWISE:
        step = dot(inputs, weights, None).to(tl.float32)
        mask = col_mask & (start < sizes.k)
        if w.scales is not None:
            step *= read_scales(w, w.scales, expert, outputs, start, mask)[None, :]
        if w.minimums is not None:
            minimums = read_scales(w, w.minimums, expert, outputs, start, mask)
            step += tl.sum(inputs.to(tl.float32), 1)[:, None] * minimums[None, :]
        sums += step if input_scales is None else step * input_scales
    else:
        sums = dot(inputs, weights, sums)
    return sums


@triton.jit
def _scaled(
    sums: tl.tensor,
    x: Operand,
    w: Operand,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    """Applies the scales that cover a whole row: per channel for the weight, and per token for the activations."""
    sums = sums.to(tl.float32)
    if w.scales is not None and not tile.STEPWISE:
        sums *= read_scales(w, w.scales, expert, columns, 0, col_mask)
    if x.scales is not None and x.GROUP == 0:
        sums *= read_scales(x, x.scales, 0, rows, 0, row_mask)
    return sums


@triton.jit
def multiply(
    x: Operand,
    w: Operand,
    gate: Operand | None,
    offsets: View | None,
    sizes: Sizes,
    output: Output | None,
    parts: View | None,
    tile: Tile,
) -> None:
    """Computes one split of one output tile. The grid is (tiles of rows, tiles of columns, splits).

    With several splits, the sums go to `parts` [weight or gate, splits, rows, columns] and there is no `output`.
    """
    if offsets is None:
        expert = tl.cast(0, tl.int32)
        first = tl.program_id(0).to(tl.int64) * tile.BLOCK_M
        stop = count_of(sizes.rows)
    else:
        expert, within = find_tile(offsets, sizes.experts, tl.program_id(0), 1, tile.BLOCK_M)
        if expert >= sizes.experts:
            return
        first = tl.load(address(offsets, (expert,))) + within
        stop = tl.load(address(offsets, (expert + 1,)))
    rows = first + tl.arange(0, tile.BLOCK_M)[:, None]
    outputs = tl.program_id(1) * tile.BLOCK_N + tl.arange(0, tile.BLOCK_N)
    row_mask = rows < stop
    begin = tl.program_id(2) * sizes.k_per_split

    SUMS: tl.constexpr = tl.int32 if tl.int8 == tile.OPERAND and not tile.STEPWISE else tl.float32
    sums = tl.zeros((tile.BLOCK_M, tile.BLOCK_N), SUMS)
    gate_sums = tl.zeros((tile.BLOCK_M, tile.BLOCK_N), SUMS)
    end = tl.minimum(begin + sizes.k_per_split, sizes.k)
    for first_input in tl.range(
        begin, end, tile.BLOCK_K * tile.STEPS, num_stages=tile.STAGES
    ):  # the scales are pipelined too
        for step in tl.static_range(tile.STEPS):
            start = tl.multiple_of(first_input + step * tile.BLOCK_K, tile.BLOCK_K)
            inputs = _converted(read_tile(x, 0, rows, row_mask, start, sizes.k, tile.BLOCK_K), tile.OPERAND)
            scales = read_scales(x, x.scales, 0, rows, start, row_mask & (start < sizes.k)) if x.GROUP > 0 else None
            sums = _step(sums, inputs, scales, w, expert, outputs, start, sizes, tile)
            if gate is not None:
                gate_sums = _step(gate_sums, inputs, scales, gate, expert, outputs, start, sizes, tile)

    columns = outputs[None, :]
    col_mask = outputs[None, :] < sizes.columns
    y = _scaled(sums, x, w, expert, rows, columns, row_mask, col_mask, tile)
    gated = None if gate is None else _scaled(gate_sums, x, gate, expert, rows, columns, row_mask, col_mask, tile)
    if output is not None:
        apply_epilogue(output, y, gated, expert, rows, columns, row_mask, col_mask)
    else:
        store(parts, (0, tl.program_id(2), rows, columns), y, row_mask & col_mask)
        if gate is not None:
            store(parts, (1, tl.program_id(2), rows, columns), gated, row_mask & col_mask)
