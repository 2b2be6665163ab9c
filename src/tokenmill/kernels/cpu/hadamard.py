"""The Hadamard transform: butterflies within each power-of-two run, then a small dense product across runs."""

from typing import NamedTuple

import torch

from ...formats.paley import paley_matrix
from ...runtime import settings
from .jit import Kernel
from .rows import WIDTH, Rows, Share, fetch_rows, row_at, rows_for, rows_of, upcoming_row
from .simd import (
    F32,
    Buffer,
    Const,
    Ptr,
    Vec,
    fma,
    full,
    inline,
    iota,
    join_lanes,
    load,
    load_part,
    primitive,
    split_lanes,
    store,
    store_part,
    swap_pairs,
    view,
    where,
)

_RUNS_AT_ONCE = 4  # divides both 28 and 36


class _Transform(NamedTuple):
    share: Share
    width: int
    run: int
    held: Const  # values that the first pass holds in registers
    inside: Const  # min(run, held)
    abreast: Const  # columns of the product across runs
    order: int
    paley: Buffer | None
    scale: float
    x: Rows
    out: Rows


@primitive
def _butterflies(x: Vec, run: int) -> Vec:
    parts = split_lanes(x, WIDTH)
    for distance in (1 << bit for bit in range(run.bit_length() - 1)):
        if distance < WIDTH:
            signs = where((iota(WIDTH) & distance) == 0, 1.0, -1.0)
            parts = [fma(part, signs, swap_pairs(part, distance)) for part in parts]
        else:
            step = distance // WIDTH
            parts = [parts[i ^ step] - part if i & step else part + parts[i ^ step] for i, part in enumerate(parts)]
    return join_lanes(parts)


@inline
def _across_vectors(values: Ptr, width: int, first: int, run: int) -> None:
    distance = first
    while distance < run:
        for start in range(0, width, 2 * distance):
            for i in range(start, start + distance, WIDTH):
                low = load(values + i, WIDTH)
                high = load(values + i + distance, WIDTH)
                store(values + i, low + high)
                store(values + i + distance, low - high)
        distance *= 2


@inline
def _across_runs(a: _Transform, to: Ptr, values: Ptr, paley: Ptr) -> None:
    for start in range(0, a.width, a.order * a.run):
        for i in range(start, start + a.run, a.abreast):
            for top in range(0, a.order, _RUNS_AT_ONCE):
                total = full(0, F32, a.abreast, _RUNS_AT_ONCE)
                for j in range(a.order):
                    signs = load(paley + top * a.order + j, 1, _RUNS_AT_ONCE, a.order)
                    total = fma(signs, load(values + i + j * a.run, a.abreast), total)
                store(to + i + top * a.run, total * a.scale, a.run)


@Kernel
def transform(a: _Transform, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    for row in rows_for(a.share, task):
        later = upcoming_row(a.share, row)
        for i in range(0, a.width, a.held):
            fetch_rows((row_at(a.x, later), row_at(a.out, later)), i, a.held)
            store(values + i, _butterflies(load_part(row_at(a.x, row) + i, a.held, a.width - i), a.inside))
        _across_vectors(values, a.width, a.held, a.run)
        if a.paley is not None:
            _across_runs(a, row_at(a.out, row), values, a.paley)
        else:
            for i in range(0, a.width, WIDTH):
                store_part(row_at(a.out, row) + i, load(values + i, WIDTH) * a.scale, a.width - i)


def hadamard(x: torch.Tensor, order: int, run: int, scale: float, out: torch.Tensor) -> None:
    share = Share.of(*x.shape)
    width = x.shape[1]
    paley = paley_matrix(order) if order > 1 else None
    most = 8 * settings().target.lanes
    held = max(min(run, most), WIDTH)
    arguments = _Transform(
        share, width, run, held, min(run, held), min(run, most // 2), order, paley, scale, rows_of(x), rows_of(out)
    )
    transform.launch(share.tasks, arguments, 4 * (width + held))
