"""A tile of the product.

Codes go to the tensor cores as they are, a step of inputs at a time. No step spans two groups, so scales multiply the
step's sums and nothing is rounded on the way. Scales that cover a whole row wait until the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..runtime import View, address, find_tile, store
from ..tensor_cores import dot
from .epilogue import Finish, write_results
from .operands import Operand, read_factors, read_tile


class Tile(NamedTuple):
    HEIGHT: Any
    WIDTH: Any
    DEPTH: Any  # of a step
    STEPS: Any  # in a turn of the loop, which is the unit in which loads are sent ahead
    STAGES: Any
    OPERAND: Any  # a type that holds both factors exactly
    STEPWISE: Any  # whether anything must be done to a step's sums


class Sizes(NamedTuple):
    rows: int
    columns: int
    depth: int
    share: int  # of the depth, for each split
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
    inside = outputs < sizes.columns
    codes = read_tile(w, expert, outputs[:, None], inside[:, None], start, sizes.depth, tile.DEPTH)
    weights = tl.trans(_converted(codes, tile.OPERAND))
    if tile.STEPWISE:
        step = dot(inputs, weights, None).to(tl.float32)
        mask = inside & (start < sizes.depth)
        if w.scales is not None:
            step *= read_factors(w, w.scales, expert, outputs, start, mask)[None, :]
        if w.minimums is not None:
            minimums = read_factors(w, w.minimums, expert, outputs, start, mask)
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
    held: tl.tensor,
    inside: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    sums = sums.to(tl.float32)
    if w.scales is not None and not tile.STEPWISE:
        sums *= read_factors(w, w.scales, expert, columns, 0, inside)
    if x.scales is not None and x.GROUP == 0:
        sums *= read_factors(x, x.scales, 0, rows, 0, held)
    return sums


@triton.jit
def multiply(
    x: Operand,
    w: Operand,
    gate: Operand | None,
    offsets: View | None,
    sizes: Sizes,
    finish: Finish | None,
    parts: View | None,
    tile: Tile,
) -> None:
    """The grid is (tiles of rows, tiles of columns, splits).

    With several splits, the sums go to `parts` [weight or gate, splits, rows, columns] and there is no `finish`.
    """
    if offsets is None:
        expert = tl.cast(0, tl.int32)
        first = tl.program_id(0).to(tl.int64) * tile.HEIGHT
        stop = sizes.rows
    else:
        expert, within = find_tile(offsets, sizes.experts, tl.program_id(0), 1, tile.HEIGHT)
        if expert >= sizes.experts:
            return
        first = tl.load(address(offsets, (expert,))) + within
        stop = tl.load(address(offsets, (expert + 1,)))
    rows = first + tl.arange(0, tile.HEIGHT)[:, None]
    outputs = tl.program_id(1) * tile.WIDTH + tl.arange(0, tile.WIDTH)
    held = rows < stop
    begin = tl.program_id(2) * sizes.share

    SUMS: tl.constexpr = tl.int32 if tl.int8 == tile.OPERAND and not tile.STEPWISE else tl.float32
    sums = tl.zeros((tile.HEIGHT, tile.WIDTH), SUMS)
    gate_sums = tl.zeros((tile.HEIGHT, tile.WIDTH), SUMS)
    end = tl.minimum(begin + sizes.share, sizes.depth)
    for turn in tl.range(begin, end, tile.DEPTH * tile.STEPS, num_stages=tile.STAGES):  # the scales are sent ahead too
        for step in tl.static_range(tile.STEPS):
            start = tl.multiple_of(turn + step * tile.DEPTH, tile.DEPTH)
            inputs = _converted(read_tile(x, 0, rows, held, start, sizes.depth, tile.DEPTH), tile.OPERAND)
            scales = read_factors(x, x.scales, 0, rows, start, held & (start < sizes.depth)) if x.GROUP > 0 else None
            sums = _step(sums, inputs, scales, w, expert, outputs, start, sizes, tile)
            if gate is not None:
                gate_sums = _step(gate_sums, inputs, scales, gate, expert, outputs, start, sizes, tile)

    columns = outputs[None, :]
    inside = outputs[None, :] < sizes.columns
    y = _scaled(sums, x, w, expert, rows, columns, held, inside, tile)
    gated = None if gate is None else _scaled(gate_sums, x, gate, expert, rows, columns, held, inside, tile)
    if finish is not None:
        write_results(finish, y, gated, expert, rows, columns, held, inside)
    else:
        store(parts, (0, tl.program_id(2), rows, columns), y, held & inside)
        if gate is not None:
            store(parts, (1, tl.program_id(2), rows, columns), gated, held & inside)
