"""Who multiplies what.

A task takes a block of input rows and a run of panels. Each panel stays in the cache while tiles of rows pass over it.
A single row is bound by memory instead, and a core draws more of that from two streams than from one. So panels go in
pairs: with the gate's, or else with the one half a run further on.
"""

from typing import NamedTuple

from ....formats import PANEL
from ..codec import decode, fetch_row
from ..jit import Kernel, claim
from ..simd import F32, Buffer, Const, Ptr, inline, routine, view
from .epilogue import Output, finish
from .loose import Loose, staged_panel
from .tiles import Inputs, Panel, Panels, moved_down, panel_of, tile
from .weights import Weight

_PREFETCH_BYTES = 1024  # how far ahead a single pass over the weights fetches


class Runs(NamedTuple):
    """How panels are dealt. Starting a run stalls on memory, so runs are few: long ones first, short ones to even out.

    Each round cuts three quarters of the remaining panels into `each` runs, and the last round all of them.
    """

    panels: int
    unit: int  # panels that stay together
    rounds: int
    each: int


class Operand(NamedTuple):
    packed: Weight
    loose: Loose | None


class Product(NamedTuple):
    rows: int
    block_rows: int
    runs: Runs
    x: Inputs
    weight: Operand
    gate: Operand | None
    output: Output
    tile_rows: Const
    abreast: bool  # a tall tile holds both panels of a pair
    offsets: Buffer  # where each expert's rows start; None if there is one weight for all
    experts: int
    stage_floats: int  # of scratch memory for a staged panel. After the sums come two of these, then the inputs


@inline
def _run_of(runs: Runs, index: int) -> tuple[int, int]:
    round = index // runs.each
    part = index % runs.each
    units = (runs.panels + runs.unit - 1) // runs.unit
    left = units >> 2 * round
    size = left if round == runs.rounds - 1 else left - (left >> 2)
    start = units - left + size * part // runs.each
    stop = units - left + size * (part + 1) // runs.each
    return start * runs.unit, min(stop * runs.unit, runs.panels)


@routine
def _sweep(x: Inputs, block: Ptr, w: Weight, panels: Panels, first: int, count: int, tall: Const) -> None:
    """The panels' sums [count, PANEL] = their product with `count` rows.

    One row fetches a little ahead of itself. The passes of several share the fetching of the next panel, and so keep
    memory busy throughout.
    """
    rest = count % tall
    size = w.depth // w.step * w.step_bytes
    passes = count // tall + rest // 4 + rest % 4 // 2 + rest % 2
    ahead = size if count > 1 else _PREFETCH_BYTES
    pace = (w.step_bytes + passes - 1) // passes
    row = 0
    while row < count:
        below = moved_down(panels, row)
        values = block + row * x.stride
        if count - row >= tall:
            tile(x, values, w, below, first + row, tall, ahead, pace)
            row += tall
        elif tall > 4 and count - row >= 4:
            tile(x, values, w, below, first + row, 4, ahead, pace)
            row += 4
        elif count - row >= 2:
            tile(x, values, w, below, first + row, 2, ahead, pace)
            row += 2
        else:
            tile(x, values, w, below, first + row, 1, ahead, pace)
            row += 1
        ahead += size // passes


@inline
def _panel(a: Product, w: Operand, expert: int, index: int, side: int, scratch: Ptr) -> Panel:
    """The panel `index` of an expert, as one `side` of a pair."""
    sums = scratch + side * a.block_rows * PANEL
    if w.loose is None:
        return panel_of(w.packed, expert * a.runs.panels + index, sums)
    stage = scratch + 2 * a.block_rows * PANEL + side * a.stage_floats
    return staged_panel(w.loose, w.packed, expert, index, stage, sums)


@inline
def _block(a: Product, first: int, count: int, stage: Ptr) -> Ptr:
    """The input rows, as the tile reads them."""
    if a.x.source is None:
        return a.x.data + first * a.x.stride  # type: ignore[operator, return-value]
    block = view(stage, a.x.staged_type)  # type: ignore[arg-type]
    for row in range(count):
        fetch_row(a.x.source, 0, 0, first + row + 1)
        decode(block + row * a.x.stride, PANEL, a.x.source, 0, 0, first + row, a.weight.packed.depth)
    return block


@inline
def _pair(a: Product, block: Ptr, one: Panel, other: Panel, first: int, count: int) -> None:
    w = a.weight.packed
    if a.abreast:
        _sweep(a.x, block, w, (one, other), first, count, a.tile_rows)
    elif count == 1:
        tile(a.x, block, w, (one, other), first, 1, _PREFETCH_BYTES, w.step_bytes)
    else:
        _sweep(a.x, block, w, (one,), first, count, a.tile_rows)
        _sweep(a.x, block, w, (other,), first, count, a.tile_rows)


@routine
def _multiply_piece(a: Product, expert: int, first_row: int, rows: int, piece: int, scratch: Ptr) -> None:
    """One block of an expert's rows, times one run of its panels. An odd panel out is paired with itself."""
    blocks = (rows + a.block_rows - 1) // a.block_rows
    skipped = piece % blocks * a.block_rows
    first = first_row + skipped
    count = min(a.block_rows, rows - skipped)
    start, stop = _run_of(a.runs, piece // blocks)
    pairs = stop - start if a.gate is not None else (stop - start + 1) // 2
    other_sums = scratch + a.block_rows * PANEL
    block = _block(a, first, count if pairs else 0, other_sums + a.block_rows * PANEL + 2 * a.stage_floats)
    for index in range(start, start + pairs):
        partner = index if a.gate is not None or index + pairs == stop else index + pairs
        one = _panel(a, a.weight, expert, index, 0, scratch)
        _pair(
            a, block, one, _panel(a, a.weight if a.gate is None else a.gate, expert, partner, 1, scratch), first, count
        )
        finish(a.output, expert, index, first, count, scratch, None if a.gate is None else other_sums)
        if a.gate is None and partner != index:
            finish(a.output, expert, partner, first, count, other_sums, None)


@Kernel
def multiply(a: Product, task: int, scratch: Ptr) -> None:
    if a.offsets is None:
        _multiply_piece(a, 0, 0, a.rows, task, view(scratch, F32))
        return
    piece = claim(a)
    passed = 0
    for expert in range(a.experts):
        rows = a.offsets[expert + 1] - a.offsets[expert]
        pieces = (rows + a.block_rows - 1) // a.block_rows * a.runs.rounds * a.runs.each
        while piece < passed + pieces:
            _multiply_piece(a, expert, a.offsets[expert], rows, piece - passed, view(scratch, F32))
            piece = claim(a)
        passed += pieces
