"""Divides the recurrence into pieces, each a band of one head's columns for one sequence, and runs them."""

from typing import NamedTuple

import torch

from ....runtime import settings
from ..jit import Kernel
from ..rows import Grid, task_rows
from ..sequences import (
    Sequences,
    has_initial_state,
    is_idle,
    read_state,
    span_of,
    state_at,
    tokens_of,
    write_state,
)
from ..simd import F32, Ptr, inline, routine, view
from .chunked import advance_chunk, prepare_chunk
from .layout import BLOCK, Records, records_for, tile_lanes
from .staging import Operands, Selection, stage, unstage
from .stepwise import advance_tokens

_FEW_TOKENS = 8  # up to here, copying the state into tiles costs more than it saves


class _Recurrence(NamedTuple):
    records: Records
    grid: Grid  # of pieces. Sequences vary fastest, so that a long one spreads over all tasks
    heads: int
    columns: int
    band: int
    chunked: int  # not a bool, which would compile the kernel twice
    direct: int  # whether tiles can be read and written where the states lie
    sequences: Sequences
    operands: Operands


@inline
def _place_of(a: _Recurrence, piece: int) -> tuple[int, int, int]:
    """Returns the sequence, the head and the first column of a piece."""
    rest = piece // a.sequences.total
    return piece % a.sequences.total, rest % a.heads, rest // a.heads * a.band


@inline
def _advance(r: Records, records: Ptr, count: int, columns: int, tiles: Ptr, chunked: int) -> None:
    whole = count // r.chunk * r.chunk if chunked else 0
    for t in range(0, whole, r.chunk):
        prepare_chunk(r, records + t * r.stride)
    for column in range(0, columns, r.lanes):
        tile = tiles + column * r.key_dim
        for t in range(0, whole, r.chunk):
            advance_chunk(r, records + t * r.stride, column, tile)
        if whole < count:
            advance_tokens(r, records + whole * r.stride, count - whole, column, tile, tile, r.lanes, None)


@routine
def _run_in_tiles(a: _Recurrence, records: Ptr, piece: int) -> None:
    """Runs a piece with its state copied into scratch memory, each tile contiguous.

    At their own stride, the state's rows would crowd a few cache sets.
    """
    r = a.records
    s = a.sequences
    sequence, head, first = _place_of(a, piece)
    start, stop = span_of(s, sequence)
    columns = min(a.band, a.columns - first)
    tiles = records + BLOCK * r.stride
    for row in range(r.key_dim):
        for column in range(0, columns, r.lanes):
            to = tiles + column * r.key_dim + row * r.lanes
            read_state(s, sequence, head, row, first + column, min(r.lanes, columns - column), to, r.lanes)
    for token in range(start, stop, BLOCK):
        count = min(BLOCK, stop - token)
        stage(a.operands, r, records, sequence, head, token, count, first, columns)
        _advance(r, records, count, columns, tiles, a.chunked)
        unstage(a.operands, r, records, sequence, head, token, count, first, columns)
    for row in range(r.key_dim):
        for column in range(0, columns, r.lanes):
            source = tiles + column * r.key_dim + row * r.lanes
            write_state(s, sequence, head, row, first + column, min(r.lanes, columns - column), source)


@inline
def _run_directly(a: _Recurrence, records: Ptr, piece: int) -> None:
    """Runs a decoding piece on its state where that lies, and prefetches the next piece's.

    Decoding is bound by the traffic of states, so a copy would cost more than it saves.
    """
    r = a.records
    s = a.sequences
    if s.state_in is not None and s.state_out is not None:
        sequence, head, first = _place_of(a, piece)
        next_sequence, next_head, _ = _place_of(a, piece + 1)
        start, stop = span_of(s, sequence)
        count = stop - start
        columns = min(a.band, a.columns - first)
        before = state_at(s, s.state_in, sequence, head) + first
        after = state_at(s, s.state_out, sequence, head) + first
        upcoming = state_at(s, s.state_in, next_sequence, next_head) + first * r.key_dim
        stage(a.operands, r, records, sequence, head, start, count, first, columns)
        for i in range(0, columns, r.lanes):
            advance_tokens(
                r, records, count, i, before + i, after + i, s.state_out.row_stride, upcoming + i * r.key_dim
            )
        unstage(a.operands, r, records, sequence, head, start, count, first, columns)


@Kernel
def recur(a: _Recurrence, task: int, scratch: Ptr) -> None:
    for piece in task_rows(a.grid, task):
        sequence = piece % a.sequences.total
        start, stop = span_of(a.sequences, sequence)
        if a.direct and start < stop <= start + _FEW_TOKENS and has_initial_state(a.sequences, sequence):
            _run_directly(a, view(scratch, F32), piece)
        elif not is_idle(a.sequences, sequence):
            _run_in_tiles(a, view(scratch, F32), piece)


def _rows_match(s: Sequences) -> bool:
    """Whether both states are there, with contiguous rows at one stride."""
    if s.state_in is None or s.state_out is None:
        return False
    contiguous = s.state_in.column_stride == s.state_out.column_stride == 1
    return contiguous and s.state_in.row_stride == s.state_out.row_stride


def _launch(operands: Operands, sequences: Sequences, key_dim: int, shape: torch.Size, stepwise: bool) -> None:
    """Runs the recurrence for values of this `shape`."""
    current = settings()
    heads, columns = shape[-2:]
    # Each band stages the keys again, so heads are split only when there are too few for the threads.
    lanes = tile_lanes(current.target)
    bands = -(-current.threads // heads)
    band = -(-columns // (bands * lanes)) * lanes
    records = records_for(current.target, operands.beta is not None, key_dim, band)
    pieces = sequences.total * heads * -(-columns // band)
    grid = Grid.of(pieces, key_dim * shape.numel() // max(pieces, 1))
    arguments = _Recurrence(
        records=records,
        grid=grid,
        heads=heads,
        columns=columns,
        band=band,
        chunked=int(not stepwise),
        direct=int(columns % lanes == 0 and _rows_match(sequences)),
        sequences=sequences,
        operands=operands,
    )
    recur.launch(grid.tasks, arguments, 4 * (BLOCK * records.stride + key_dim * band))


def gated_recurrence(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor | None,
    scale: float,
    eps: float | None,
    repeats: int,
    stepwise: bool,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    packed = starts is not None
    operands = Operands(
        q=tokens_of(q, packed),
        k=tokens_of(k, packed),
        v=tokens_of(v, packed),
        decay=tokens_of(decay, packed),
        beta=tokens_of(beta, packed),
        decays_per_head=decay.shape[-1] if decay.ndim == v.ndim else 1,
        key_heads=k.shape[-2],
        repeats=repeats,
        scale=scale,
        eps=eps,
        selection=None,
        out=tokens_of(out, packed),
    )
    _launch(operands, Sequences.of(v.shape, starts, slots, fresh, state, state_out), k.shape[-1], v.shape, stepwise)


def selective_scan(
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    skip: torch.Tensor | None,
    gate: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    dt_min: float,
    dt_max: float,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    packed = starts is not None
    groups, state_size = b.shape[-2:]
    selection = Selection(
        rates=a, skip=skip, gate=tokens_of(gate, packed), dt_bias=dt_bias, dt_min=dt_min, dt_max=dt_max
    )
    operands = Operands(
        q=tokens_of(c, packed),
        k=tokens_of(b, packed),
        v=tokens_of(x, packed),
        decay=tokens_of(dt, packed),
        beta=None,
        decays_per_head=1,
        key_heads=groups,
        repeats=x.shape[-2] // groups,
        scale=1.0,
        eps=None,
        selection=selection,
        out=tokens_of(out, packed),
    )
    _launch(operands, Sequences.of(x.shape, starts, slots, fresh, state, state_out), state_size, x.shape, stepwise=True)
