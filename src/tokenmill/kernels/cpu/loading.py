"""Reads rows of weights from a file on all threads, and packs them while they are still in the cache.

Floats may be quantised on the way. Otherwise one kernel packs every type of block, by the table that
`formats.bit_moves` traces for it. The 16 rows of a panel are the lanes of its vectors, so a move is a load, a
rotation and a mask for a whole line.
"""

from typing import Any, NamedTuple

import torch

from ...formats import PANEL, PackedWeight
from ...formats import bit_moves as table
from ...formats.bit_moves import BlockEncoding
from .jit import Kernel
from .quantize_weight import Panels, panel_scratch_bytes, quantize_panel
from .rows import Grid, task_rows
from .simd import (
    I32,
    U8,
    U16,
    U32,
    Buffer,
    Ptr,
    Vec,
    any_lane,
    bitcast,
    full,
    iota,
    load,
    primitive,
    read_file,
    routine,
    store,
    transpose,
    view,
    where,
)
from .simd.dtypes import BY_NAME, DType

_TILE_BYTES = 4 * PANEL  # of each row, that are transposed at a time


class FileRows(NamedTuple):
    """Rows that lie anywhere in an open file."""

    descriptor: int
    height: int
    row_bytes: int
    starts: Buffer  # int64 [height], in bytes


@routine
def _read_rows(rows: FileRows, first: int, stop: int, out: Ptr) -> bool:
    """Reads these rows to `out` without gaps, with one call for each run of neighbours. Returns whether all came."""
    row = first
    while row < stop:
        start = rows.starts[row]
        size = 0
        while row < stop and rows.starts[row] == start + size:
            size += rows.row_bytes
            row += 1
        done = 0
        while done < size:
            count = read_file(rows.descriptor, out + done, size - done, start + done)
            if count <= 0:
                return False
            done += count
        out = out + size
    return True


class _Quantize(NamedTuple):
    grid: Grid  # of panels
    rows: FileRows
    rows_offset: int  # in the scratch, where a panel's rows are read to
    dtype: DType
    out: Panels
    failed: Buffer


@Kernel
def quantize_file_rows(a: _Quantize, task: int, scratch: Ptr) -> None:
    stored = scratch + a.rows_offset
    for panel in task_rows(a.grid, task):
        if not _read_rows(a.rows, panel * PANEL, min((panel + 1) * PANEL, a.rows.height), stored):
            a.failed[0] = 1
            return
        quantize_panel(a.out, panel, view(stored, a.dtype), a.out.width, scratch)


def quantize_floats(rows: FileRows, dtype: torch.dtype, out: PackedWeight) -> bool:
    """Quantises rows of floats into `out`, as `quantize_weight` does. Returns if all was read."""
    panels = Panels.of(out)
    arguments = _Quantize(
        grid=Grid.of(len(out.data), PANEL * rows.row_bytes),
        rows=rows,
        rows_offset=panel_scratch_bytes(panels),
        dtype=BY_NAME[str(dtype).removeprefix("torch.")],
        out=panels,
        failed=torch.zeros(1, dtype=torch.int32),
    )
    quantize_file_rows.launch(arguments.grid.tasks, arguments, arguments.rows_offset + PANEL * rows.row_bytes)
    return not arguments.failed.item()


class _Part(NamedTuple):
    """The data, the scales or the minimums of a packed weight, and the lines of the table that fill it."""

    first_line: int
    line_stop: int
    block_bytes: int
    out: Buffer


class _Pack(NamedTuple):
    grid: Grid  # of panels
    rows: FileRows
    blocks: int  # in a row
    block_bytes: int
    words_bytes: int  # at the start of the scratch, for one block of each row of a panel
    lines: Buffer
    moves: Buffer
    data: _Part
    scales: _Part
    minimums: _Part
    failed: Buffer


@primitive
def _transpose_tile(rows: Ptr, row_bytes: Any, words: Ptr) -> None:
    store(view(words, U32), transpose(bitcast(load(rows, _TILE_BYTES, PANEL, row_bytes), U32)), PANEL)


@primitive
def _moved(word: Vec, move: Ptr) -> Vec:
    rotation = load(move + table.ROTATION, 1)
    return (word << rotation | word >> (0 - rotation & table.WORD_BITS - 1)) & load(move + table.MASK, 1)


@primitive
def _carries(lanes: Vec, exponents: Vec) -> Vec:
    """Adds 1 to each of the fields `exponents`, and returns the carries, which only a field of all ones has."""
    ones = exponents ^ exponents & exponents << 1
    return (lanes & exponents) + ones & (exponents ^ -1)


@routine
def _fill(a: _Pack, part: _Part, words: Ptr, block: int, rows: int) -> bool:
    """Writes one block of a panel that has so many `rows`, from its transposed `words`. Returns if it is finite."""
    out = part.out + block * part.block_bytes
    lines = view(a.lines, U32)
    present = where(iota(PANEL) < full(rows, I32, 1), full(-1, U32, PANEL), full(0, U32, PANEL))
    carries = full(0, U32, PANEL)
    first_move = a.lines[(part.first_line - 1) * table.LINE_COLUMNS + table.MOVES_STOP] if part.first_line else 0
    for index in range(part.first_line, part.line_stop):
        line = a.lines + index * table.LINE_COLUMNS
        lanes = full(0, U32, PANEL)
        for at in range(first_move, line[table.MOVES_STOP]):
            move = a.moves + at * table.MOVE_COLUMNS
            lanes |= _moved(load(words + move[table.WORD] * PANEL, PANEL), view(move, U32))
        first_move = line[table.MOVES_STOP]
        lanes = (lanes ^ load(lines + index * table.LINE_COLUMNS + table.INVERTED, 1)) & present
        carries |= _carries(lanes, load(lines + index * table.LINE_COLUMNS + table.EXPONENTS, 1))
        if line[table.LANE_BYTES] == 4:
            store(view(out + line[table.OFFSET], U32), lanes)
        elif line[table.LANE_BYTES] == 2:
            store(view(out + line[table.OFFSET], U16), lanes)
        else:
            store(view(out + line[table.OFFSET], U8), lanes)
    return not any_lane(carries != 0)


@Kernel
def pack_file_rows(a: _Pack, task: int, scratch: Ptr) -> None:
    words = view(scratch, U32)
    stored = scratch + a.words_bytes
    for panel in task_rows(a.grid, task):
        rows = min(PANEL, a.rows.height - panel * PANEL)
        sound = _read_rows(a.rows, panel * PANEL, panel * PANEL + rows, stored)
        for block in range(a.blocks):
            for at in range(0, a.block_bytes, _TILE_BYTES):
                _transpose_tile(stored + block * a.block_bytes + at, a.rows.row_bytes, scratch + at * PANEL)
            index = panel * a.blocks + block
            sound &= _fill(a, a.data, words, index, rows)
            sound &= _fill(a, a.scales, words, index, rows)
            sound &= _fill(a, a.minimums, words, index, rows)
        if not sound:
            a.failed[0] = 1
            return


def pack_rows(rows: FileRows, encoding: BlockEncoding, out: PackedWeight) -> bool:
    """Packs rows of whole blocks into `out`, which starts as zeros. Returns if all was read and is finite."""
    plan = encoding.bit_moves
    bounds = zip((0, *plan.line_stops), plan.line_stops, plan.part_bytes, out.parts(), strict=False)
    parts = [
        _Part(first_line=first, line_stop=stop, block_bytes=size, out=part.view(torch.uint8))
        for first, stop, size, part in bounds
    ]
    data, scales, minimums, *_ = *parts, *[parts[0]._replace(line_stop=0)] * 2
    grid = Grid.of(len(out.data), PANEL * rows.row_bytes)
    arguments = _Pack(
        grid=grid,
        rows=rows,
        blocks=rows.row_bytes // encoding.block_bytes,
        block_bytes=encoding.block_bytes,
        words_bytes=-(-encoding.block_bytes // _TILE_BYTES) * _TILE_BYTES * PANEL,
        lines=plan.lines,
        moves=plan.moves,
        data=data,
        scales=scales,
        minimums=minimums,
        failed=torch.zeros(1, dtype=torch.int32),
    )
    pack_file_rows.launch(grid.tasks, arguments, arguments.words_bytes + PANEL * rows.row_bytes + _TILE_BYTES)
    return not arguments.failed.item()
