"""Divides a matmul among threads, and blocks it for the cache.

A task takes a block of input rows and a run of panels. Each panel stays in the cache while tiles of rows pass over it.
A single row is bound by memory instead, and a core draws more of that from two streams than from one. So panels go in
pairs: with the gate's, or else with the one half a run further on.
"""

from typing import NamedTuple

from ....formats import PANEL
from ..codec import prefetch_head, read_head
from ..jit import Kernel, claim, claim_on, finish_claims, node_in_turn
from ..rows import row_at
from ..simd import F32, Buffer, Const, Ptr, inline, routine, view
from .block_inputs import stage_row
from .epilogue import Output, apply_epilogue
from .opposed import MIN_ROWS, oppose_rows, opposed_tiles
from .panels import Inputs, Panel, Panels, offset_sums, panel_of
from .super_blocks import super_block_tiles
from .tiles import microkernel, weight_only_tiles
from .unpacked import Unpacked, staged_panel
from .weights import Weight

_PREFETCH_BYTES = 1024  # how far ahead a single pass over the weights prefetches
_TILES_TO_STAGE = 2  # a single one unpacks the weights straight into its registers


class Runs(NamedTuple):
    """How panels are dealt to tasks, as in guided self-scheduling: long runs first, and short ones to even out.

    Starting a run stalls on memory, so runs are few. Each round cuts three quarters of the remaining panels into
    `per_round` runs, and the last round all of them.
    """

    panels: int
    panels_together: int  # panels that stay together
    rounds: int
    per_round: int
    nodes: int | None = None  # NUMA nodes. Each holds an equal part of the panels, and has rounds of its own


class Sharing(NamedTuple):
    """How the tasks share a weight that lies on several NUMA nodes, in equal parts of its panels or experts."""

    nodes: int
    tasks: int
    by_node: bool = True  # names the variant


class Operand(NamedTuple):
    """A weight in the packed layout. If `unpacked` is given, its panels are staged from there."""

    packed: Weight
    unpacked: Unpacked | None


class MatmulArgs(NamedTuple):
    rows: int
    block_rows: int
    runs: Runs
    x: Inputs
    weight: Operand
    gate: Operand | None
    output: Output
    tile_rows: Const
    two_panels: bool  # the register tile holds both panels of a pair
    opposed: bool  # enough rows go to `opposed_tiles`
    offsets: Buffer  # where each expert's rows start; None if there is one weight for all
    experts: int
    sharing: Sharing | None
    stage_floats: int  # of scratch memory for a staged panel. After the sums come two of these, then the inputs


@inline
def _run_of(runs: Runs, index: int) -> tuple[int, int]:
    """Returns the first panel of run `index`, and the one after its last."""
    round = index // runs.per_round
    part = index % runs.per_round
    bundles = (runs.panels + runs.panels_together - 1) // runs.panels_together
    end = bundles
    if runs.nodes is not None:
        node = round // runs.rounds
        round %= runs.rounds
        end = bundles * (node + 1) // runs.nodes
        bundles = end - bundles * node // runs.nodes
    left = bundles >> 2 * round
    size = left if round == runs.rounds - 1 else left - (left >> 2)
    start = end - left + size * part // runs.per_round
    stop = end - left + size * (part + 1) // runs.per_round
    return start * runs.panels_together, min(stop * runs.panels_together, runs.panels)


@routine
def _multiply_rows(x: Inputs, block: Ptr, w: Weight, panels: Panels, first: int, count: int, tile_rows: Const) -> None:
    """Multiplies `count` input rows by the panels, into the panels' sums [count, PANEL].

    A single row prefetches a little ahead of itself. The passes of several rows share the prefetching of the next
    panel, and so keep memory busy throughout.
    """
    rest = count % tile_rows
    size = w.padded_k // w.step * w.step_bytes
    passes = count // tile_rows + rest // 4 + rest % 4 // 2 + rest % 2
    ahead = size if count > 1 else _PREFETCH_BYTES
    prefetch_step = (w.step_bytes + passes - 1) // passes
    row = 0
    if count >= _TILES_TO_STAGE * tile_rows:
        if x.record is not None:
            row = count - rest
            super_block_tiles(x, block, w, panels, row, tile_rows, ahead, prefetch_step)
        elif w.format.bits != 0 and x.statistics is None and block.dtype == F32:
            row = count - rest
            weight_only_tiles(x, block, w, panels, row, tile_rows, ahead, prefetch_step)
        ahead += row // tile_rows * (size // passes)
    while row < count:
        below = offset_sums(panels, row)
        values = block + row * x.stride
        if count - row >= tile_rows:
            microkernel(x, values, w, below, first + row, tile_rows, ahead, prefetch_step)
            row += tile_rows
        elif tile_rows > 4 and count - row >= 4:
            microkernel(x, values, w, below, first + row, 4, ahead, prefetch_step)
            row += 4
        elif count - row >= 2:
            microkernel(x, values, w, below, first + row, 2, ahead, prefetch_step)
            row += 2
        else:
            microkernel(x, values, w, below, first + row, 1, ahead, prefetch_step)
            row += 1
        ahead += size // passes


@inline
def _panel(a: MatmulArgs, w: Operand, expert: int, index: int, side: int, scratch: Ptr) -> Panel:
    """Returns an expert's panel `index`, staged if need be, as `side` 0 or 1 of a pair."""
    sums = scratch + side * a.block_rows * PANEL
    if w.unpacked is None:
        return panel_of(w.packed, expert * a.runs.panels + index, sums)
    stage = scratch + 2 * a.block_rows * PANEL + side * a.stage_floats
    return staged_panel(w.unpacked, w.packed, expert, index, stage, sums)


@inline
def _input_block(a: MatmulArgs, first: int, count: int, stage: Ptr) -> Ptr:
    """Returns a block of input rows as the microkernel reads them, converted into `stage` if need be."""
    if a.opposed and count >= MIN_ROWS:
        oppose_rows(a.x, a.weight.packed, first, count, stage)
    if a.x.data is not None:
        return a.x.data + first * a.x.stride  # type: ignore[no-any-return]
    block = view(stage, a.x.staged_type)  # type: ignore[arg-type]
    width = a.weight.packed.padded_k
    for row in range(count):
        to = block + row * a.x.stride
        if a.x.source is None:
            codes = row_at(a.x.codes, first + row)
            stage_row(to, a.x.block_stride, codes, row_at(a.x.statistics, first + row), width, a.x.record)
        else:
            prefetch_head(a.x.source, 0, 0, first + row + 1)
            read_head(to, PANEL, a.x.source, 0, 0, first + row, width)
    return block


@inline
def _multiply_pair(a: MatmulArgs, block: Ptr, stage: Ptr, one: Panel, other: Panel, first: int, count: int) -> None:
    w = a.weight.packed
    if a.opposed and count >= MIN_ROWS:
        opposed_tiles(w, (one, other), count, stage)
    elif a.two_panels:
        _multiply_rows(a.x, block, w, (one, other), first, count, a.tile_rows)
    elif count == 1:
        microkernel(a.x, block, w, (one, other), first, 1, _PREFETCH_BYTES, w.step_bytes)
    else:
        _multiply_rows(a.x, block, w, (one,), first, count, a.tile_rows)
        _multiply_rows(a.x, block, w, (other,), first, count, a.tile_rows)


@routine
def _multiply_piece(a: MatmulArgs, expert: int, first_row: int, rows: int, piece: int, scratch: Ptr) -> None:
    """Multiplies one block of an expert's rows by one run of its panels. An odd panel out is paired with itself."""
    blocks = (rows + a.block_rows - 1) // a.block_rows
    skipped = piece % blocks * a.block_rows
    first = first_row + skipped
    count = min(a.block_rows, rows - skipped)
    start, stop = _run_of(a.runs, piece // blocks)
    pairs = stop - start if a.gate is not None else (stop - start + 1) // 2
    other_sums = scratch + a.block_rows * PANEL
    stage = other_sums + a.block_rows * PANEL + 2 * a.stage_floats
    block = _input_block(a, first, count if pairs else 0, stage)
    for index in range(start, start + pairs):
        partner = index if a.gate is not None or index + pairs == stop else index + pairs
        one = _panel(a, a.weight, expert, index, 0, scratch)
        other = _panel(a, a.weight if a.gate is None else a.gate, expert, partner, 1, scratch)
        _multiply_pair(a, block, stage, one, other, first, count)
        apply_epilogue(a.output, expert, index, first, count, scratch, None if a.gate is None else other_sums)
        if a.gate is None and partner != index:
            apply_epilogue(a.output, expert, partner, first, count, other_sums, None)


@inline
def _pieces(a: MatmulArgs, rows: int) -> int:
    return (rows + a.block_rows - 1) // a.block_rows * a.runs.rounds * a.runs.per_round


@inline
def _claim(a: MatmulArgs, node: int, scratch: Ptr) -> int:
    piece: int = claim(a) if a.sharing is None else claim_on(scratch, node)
    return piece


@inline
def _multiply_experts(a: MatmulArgs, start: int, stop: int, node: int, scratch: Ptr) -> None:
    """Claims pieces of the experts from `start` to before `stop`, which lie on `node`, until none is left."""
    piece = _claim(a, node, scratch)
    pieces_before = 0
    for expert in range(start, stop):
        rows = a.offsets[expert + 1] - a.offsets[expert]
        pieces = _pieces(a, rows)
        while piece < pieces_before + pieces:
            _multiply_piece(a, expert, a.offsets[expert], rows, piece - pieces_before, view(scratch, F32))
            piece = _claim(a, node, scratch)
        pieces_before += pieces


@inline
def _multiply_on_node(a: MatmulArgs, node: int, nodes: int, scratch: Ptr) -> None:
    """Claims pieces of the part of the weight that lies on `node`, until none is left."""
    if a.offsets is not None:
        _multiply_experts(a, a.experts * node // nodes, a.experts * (node + 1) // nodes, node, scratch)
        return
    pieces = _pieces(a, a.rows)
    piece = claim_on(scratch, node)
    while piece < pieces:
        _multiply_piece(a, 0, 0, a.rows, node * pieces + piece, view(scratch, F32))
        piece = claim_on(scratch, node)


@Kernel
def multiply(a: MatmulArgs, task: int, scratch: Ptr) -> None:
    """Runs one task of a dense matmul or, given `offsets`, claims pieces of a grouped GEMM over the experts.

    On several NUMA nodes, each task claims the pieces of its thread's own node, and then steals the others'.
    """
    if a.sharing is not None:
        for turn in range(a.sharing.nodes):
            _multiply_on_node(a, node_in_turn(scratch, turn, a.sharing.nodes), a.sharing.nodes, scratch)
        finish_claims(claim(a), a.sharing.tasks, scratch, a.sharing.nodes)
    elif a.offsets is None:
        _multiply_piece(a, 0, 0, a.rows, task, view(scratch, F32))
    else:
        _multiply_experts(a, 0, a.experts, 0, scratch)
