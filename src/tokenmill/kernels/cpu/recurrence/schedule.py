"""Divides the work into units, each a band of one head's columns for one sequence, and runs them."""

from typing import NamedTuple

import torch

from ....runtime import settings
from ..jit import Kernel
from ..rows import Share, rows_for
from ..sequences import (
    Sequences,
    Tokens,
    continues,
    is_idle,
    read_state,
    span_of,
    state_at,
    token_at,
    tokens_of,
    write_state,
)
from ..simd import F32, Ptr, inline, routine, view
from .chunked import leap, relate
from .layout import BLOCK, Records, records_for, tile_lanes
from .staging import Inputs, stage, unstage
from .stepwise import step_through

_FEW_TOKENS = 8  # up to here, copying the state into tiles costs more than it saves


class _Recurrence(NamedTuple):
    records: Records
    share: Share  # of units. Sequences vary fastest, so that a long one spreads over all tasks
    heads: int
    columns: int
    band: int
    chunked: int  # not a bool, which would compile the kernel twice
    direct: int  # whether tiles can be read and written where the states lie
    sequences: Sequences
    inputs: Inputs
    out: Tokens


@inline
def _place_of(a: _Recurrence, unit: int) -> tuple[int, int, int]:
    """(sequence, head, first column)"""
    rest = unit // a.sequences.total
    return unit % a.sequences.total, rest % a.heads, rest // a.heads * a.band


@inline
def _advance(r: Records, records: Ptr, count: int, columns: int, tiles: Ptr, chunked: int) -> None:
    whole = count // r.chunk * r.chunk if chunked else 0
    for t in range(0, whole, r.chunk):
        relate(r, records + t * r.pitch)
    for column in range(0, columns, r.lanes):
        tile = tiles + column * r.size
        for t in range(0, whole, r.chunk):
            leap(r, records + t * r.pitch, column, tile)
        if whole < count:
            step_through(r, records + whole * r.pitch, count - whole, column, tile, tile, r.lanes, None)


@routine
def _run_in_tiles(a: _Recurrence, records: Ptr, unit: int) -> None:
    """Keeps the state in scratch, each tile contiguous: at their own stride, its rows would crowd a few cache sets."""
    r = a.records
    s = a.sequences
    sequence, head, first = _place_of(a, unit)
    start, stop = span_of(s, sequence)
    columns = min(a.band, a.columns - first)
    tiles = records + BLOCK * r.pitch
    for row in range(r.size):
        for column in range(0, columns, r.lanes):
            to = tiles + column * r.size + row * r.lanes
            read_state(s, sequence, head, row, first + column, min(r.lanes, columns - column), to, r.lanes)
    for token in range(start, stop, BLOCK):
        count = min(BLOCK, stop - token)
        stage(a.inputs, r, records, sequence, head, token, count, first, columns)
        _advance(r, records, count, columns, tiles, a.chunked)
        unstage(r, records, count, columns, token_at(a.out, sequence, token, head) + first, a.out.token_stride)
    for row in range(r.size):
        for column in range(0, columns, r.lanes):
            source = tiles + column * r.size + row * r.lanes
            write_state(s, sequence, head, row, first + column, min(r.lanes, columns - column), source)


@inline
def _run_directly(a: _Recurrence, records: Ptr, unit: int) -> None:
    """Decoding is bound by the traffic of states, so this copies none, and fetches the next unit's as it goes."""
    r = a.records
    s = a.sequences
    if s.before is not None and s.after is not None:
        sequence, head, first = _place_of(a, unit)
        next_sequence, next_head, _ = _place_of(a, unit + 1)
        start, stop = span_of(s, sequence)
        count = stop - start
        columns = min(a.band, a.columns - first)
        before = state_at(s, s.before, sequence, head) + first
        after = state_at(s, s.after, sequence, head) + first
        upcoming = state_at(s, s.before, next_sequence, next_head) + first * r.size
        stage(a.inputs, r, records, sequence, head, start, count, first, columns)
        for i in range(0, columns, r.lanes):
            step_through(r, records, count, i, before + i, after + i, s.after.row_stride, upcoming + i * r.size)
        unstage(r, records, count, columns, token_at(a.out, sequence, start, head) + first, a.out.token_stride)


@Kernel
def recur(a: _Recurrence, task: int, scratch: Ptr) -> None:
    for unit in rows_for(a.share, task):
        sequence = unit % a.sequences.total
        start, stop = span_of(a.sequences, sequence)
        if a.direct and start < stop <= start + _FEW_TOKENS and continues(a.sequences, sequence):
            _run_directly(a, view(scratch, F32), unit)
        elif not is_idle(a.sequences, sequence):
            _run_in_tiles(a, view(scratch, F32), unit)


def _rows_match(s: Sequences) -> bool:
    """Whether both states are there, with contiguous rows at one stride."""
    if s.before is None or s.after is None:
        return False
    return s.before.column_stride == s.after.column_stride == 1 and s.before.row_stride == s.after.row_stride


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
    key_shape = k.shape
    shape = v.shape
    packed = starts is not None
    current = settings()
    key_heads = key_shape[-2]
    size = key_shape[-1]
    heads = shape[-2]
    columns = shape[-1]
    sequences = Sequences.of(shape, starts, slots, fresh, state, state_out)
    # Each band stages the keys again, so heads are split only when there are too few for the threads.
    lanes = tile_lanes(current.target)
    bands = -(-current.threads // heads)
    band = -(-columns // (bands * lanes)) * lanes
    records = records_for(current.target, beta is not None, size, band)
    units = sequences.total * heads * -(-columns // band)
    share = Share.of(units, size * v.numel() // max(units, 1))
    tensors = [tokens_of(x, packed) for x in (q, k, v, decay, beta)]
    decays_per_head = decay.shape[-1] if decay.ndim == len(shape) else 1
    inputs = Inputs._make([*tensors, decays_per_head, key_heads, repeats, scale, eps])
    paths = int(not stepwise), int(columns % lanes == 0 and _rows_match(sequences))
    arguments = _Recurrence(records, share, heads, columns, band, *paths, sequences, inputs, tokens_of(out, packed))
    recur.launch(share.tasks, arguments, 4 * (BLOCK * records.pitch + size * band))
