"""The depthwise causal convolution (causal conv1d) of recurrent layers.

A task takes a band of channels through whole sequences. Its scratch holds float32 rows of that band: the bias, a row of
weights for each tap, and a ring of the latest inputs. So each input is read once, before its output is written.
"""

from typing import NamedTuple

import torch

from ...runtime import settings
from .activation import activated
from .jit import Kernel
from .rows import WIDTH, Grid, convert_row, task_rows
from .sequences import Sequences, Tokens, copy_strided, is_idle, read_state, span_of, token_at, tokens_of, write_state
from .simd import (
    F32,
    Buffer,
    Const,
    Ptr,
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
    take_lanes,
    view,
)

_WIDEST_BAND = 512  # with the usual taps, the scratch then takes half of the smallest L1 cache
_USUAL_TAPS = 4
_PREFETCH_TOKENS = 4  # a band's rows are too far apart for the processor to foresee


class _Convolution(NamedTuple):
    grid: Grid  # of pairs (band, sequence)
    sequences: Sequences
    channels: int
    band: int
    lanes: Const  # channels that are computed together; divides `band`
    taps: int
    x: Tokens
    weight: Buffer
    channel_stride: int
    tap_stride: int
    bias: Buffer | None
    activation: str | None
    out: Tokens


@primitive
def _separate_taps(to: Ptr, band: int, weight: Ptr) -> None:
    interleaved = load(weight, _USUAL_TAPS * WIDTH)
    for tap in range(_USUAL_TAPS):
        store(to + tap * band, take_lanes(interleaved, tap, WIDTH, _USUAL_TAPS))


@inline
def _stage_weights(a: _Convolution, bias: Ptr, first: int, count: int) -> None:
    if a.bias is None or count < a.band:
        for i in range(0, (1 + a.taps) * a.band, WIDTH):
            store(bias + i, full(0, F32, WIDTH))
    if a.bias is not None:
        convert_row(bias, a.bias + first, count)
    weights = bias + a.band
    source = a.weight + first * a.channel_stride
    contiguous = a.taps == _USUAL_TAPS and a.channel_stride == _USUAL_TAPS and a.tap_stride == 1
    done = count // WIDTH * WIDTH if contiguous else 0
    for i in range(0, done, WIDTH):
        _separate_taps(weights + i, a.band, source + i * _USUAL_TAPS)
    for tap in range(a.taps):
        rest = source + done * a.channel_stride + tap * a.tap_stride
        copy_strided(weights + tap * a.band + done, 1, rest, a.channel_stride, count - done)


@inline
def _next_ring_row(a: _Convolution, row: int) -> int:
    return row + 1 if row + 1 < a.taps else 0


@routine
def _convolve_sequence(a: _Convolution, bias: Ptr, sequence: int, first: int, count: int) -> None:
    weights = bias + a.band
    ring = bias + (1 + a.taps) * a.band
    for row in range(a.taps - 1):
        read_state(a.sequences, sequence, 0, row, first, count, ring + row * a.band, a.band)
    start, stop = span_of(a.sequences, sequence)
    oldest = 0
    for token in range(start, stop):
        x = token_at(a.x, sequence, token, 0) + first
        out = token_at(a.out, sequence, token, 0) + first
        ahead = min(_PREFETCH_TOKENS, stop - 1 - token)
        for i in range(0, count, a.lanes):
            prefetch(x + ahead * a.x.token_stride + i, a.lanes)
            prefetch(out + ahead * a.out.token_stride + i, a.lanes)
            total = load(bias + i, a.lanes)
            row = oldest
            for tap in range(a.taps - 1):
                total = fma(load(weights + tap * a.band + i, a.lanes), load(ring + row * a.band + i, a.lanes), total)
                row = _next_ring_row(a, row)
            newest = load_part(x + i, a.lanes, count - i)
            store(ring + row * a.band + i, newest)
            total = fma(load(weights + (a.taps - 1) * a.band + i, a.lanes), newest, total)
            store_part(out + i, activated(total, a.activation), count - i)
        oldest = _next_ring_row(a, oldest)
    for row in range(a.taps - 1):
        write_state(a.sequences, sequence, 0, row, first, count, ring + oldest * a.band)
        oldest = _next_ring_row(a, oldest)


@Kernel
def convolve(a: _Convolution, task: int, scratch: Ptr) -> None:
    staged = -1
    for pair in task_rows(a.grid, task):
        first = pair // a.sequences.total * a.band
        sequence = pair % a.sequences.total
        if is_idle(a.sequences, sequence):
            continue
        count = min(a.band, a.channels - first)
        if first != staged:
            _stage_weights(a, view(scratch, F32), first, count)
            staged = first
        _convolve_sequence(a, view(scratch, F32), sequence, first, count)


def causal_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    starts: torch.Tensor | None,
    slots: torch.Tensor | None,
    fresh: torch.Tensor | None,
    state: torch.Tensor | None,
    state_out: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    sequences = Sequences.of(x.shape, starts, slots, fresh, state, state_out)
    packed = starts is not None
    channels, taps = weight.shape
    current = settings()
    lanes = 4 * current.target.lanes
    band = min(-(-channels // (lanes * current.threads)) * lanes, _WIDEST_BAND)
    pairs = -(-channels // band) * sequences.total
    grid = Grid.of(pairs, x.numel() // max(pairs, 1))
    arguments = _Convolution(
        grid=grid,
        sequences=sequences,
        channels=channels,
        band=band,
        lanes=lanes,
        taps=taps,
        x=tokens_of(x, packed),
        weight=weight,
        channel_stride=weight.stride(0),
        tap_stride=weight.stride(1),
        bias=bias,
        activation=activation,
        out=tokens_of(out, packed),
    )
    convolve.launch(grid.tasks, arguments, 4 * (1 + 2 * taps) * band)
