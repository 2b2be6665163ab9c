"""The fast Walsh-Hadamard transform: butterflies within each power-of-two run, then a small matmul across runs."""

from typing import NamedTuple

import torch

from ...formats.paley import paley_matrix
from ...runtime import settings
from .jit import Kernel
from .rows import WIDTH, Grid, Rows, prefetch_rows, row_at, row_to_prefetch, rows_of, task_rows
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
    grid: Grid
    width: int
    run: int
    tile: Const  # values that the first pass holds in registers
    tile_run: Const  # min(run, tile)
    columns: Const  # columns of the matmul across runs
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
        for i in range(start, start + a.run, a.columns):
            for top in range(0, a.order, _RUNS_AT_ONCE):
                total = full(0, F32, a.columns, _RUNS_AT_ONCE)
                for j in range(a.order):
                    signs = load(paley + top * a.order + j, 1, _RUNS_AT_ONCE, a.order)
                    total = fma(signs, load(values + i + j * a.run, a.columns), total)
                store(to + i + top * a.run, total * a.scale, a.run)


@Kernel
def transform(a: _Transform, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    for row in task_rows(a.grid, task):
        later = row_to_prefetch(a.grid, row)
        for i in range(0, a.width, a.tile):
            prefetch_rows((row_at(a.x, later), row_at(a.out, later)), i, a.tile)
            store(values + i, _butterflies(load_part(row_at(a.x, row) + i, a.tile, a.width - i), a.tile_run))
        _across_vectors(values, a.width, a.tile, a.run)
        if a.paley is not None:
            _across_runs(a, row_at(a.out, row), values, a.paley)
        else:
            for i in range(0, a.width, WIDTH):
                store_part(row_at(a.out, row) + i, load(values + i, WIDTH) * a.scale, a.width - i)


def hadamard(x: torch.Tensor, order: int, run: int, scale: float, out: torch.Tensor) -> None:
    grid = Grid.of(*x.shape)
    width = x.shape[1]
    paley = paley_matrix(order) if order > 1 else None
    target = settings().target
    tile = max(min(run, 8 * target.lanes), WIDTH)
    arguments = _Transform(
        grid=grid,
        width=width,
        run=run,
        tile=tile,
        tile_run=min(run, tile),
        columns=min(run, target.registers // 2 // _RUNS_AT_ONCE * target.lanes),  # sums fill half of the registers
        order=order,
        paley=paley,
        scale=scale,
        x=rows_of(x),
        out=rows_of(out),
    )
    transform.launch(grid.tasks, arguments, 4 * (width + tile))
