"""The two limits of the roofline: a kernel that only reads memory, and one that only multiplies bytes."""

from typing import NamedTuple

import torch

from ...formats import PANEL, SPAN
from ...formats.codec import STEP
from ...runtime import settings
from .jit import Kernel
from .matmul.tiles import byte_tile
from .rows import WIDTH, Grid, task_rows
from .simd import I32, Buffer, Const, Ptr, Vec, dot_bytes, full, load, prefetch, primitive, store, sum_lanes

_PREFETCH_ELEMENTS = 512


class _Sum(NamedTuple):
    grid: Grid
    width: int
    x: Buffer
    out: Buffer
    streams: Const


@Kernel
def read_memory(a: _Sum, task: int, scratch: Ptr) -> None:
    part = a.width // a.streams
    for row in task_rows(a.grid, task):
        x = a.x + row * a.width
        total = full(0, I32, WIDTH, a.streams)
        for i in range(0, part, WIDTH):
            for stream in range(a.streams):
                prefetch(x + stream * part + i + _PREFETCH_ELEMENTS)
            total += load(x + i, WIDTH, a.streams, part)
        store(a.out + row * a.streams, sum_lanes(total), 1)


def partial_sums(x: torch.Tensor, streams: int) -> torch.Tensor:
    """Sums each of `streams` equal parts of the rows of contiguous int32 `x`, reading the parts side by side."""
    rows, width = x.shape
    if x.dtype != torch.int32 or not x.is_contiguous() or width % (streams * WIDTH):
        raise ValueError(f"x must be contiguous int32, with a multiple of {streams * WIDTH} columns")
    grid = Grid.of(rows, width)
    out = torch.empty(rows, streams, dtype=torch.int32)
    read_memory.launch(grid.tasks, _Sum(grid=grid, width=width, x=x, out=out, streams=streams))
    return out


class _Dots(NamedTuple):
    repeats: int
    weights: Buffer
    inputs: Buffer
    out: Buffer
    rows: Const
    lanes: Const


@primitive
def _add_span(total: Vec, weights: Ptr, inputs: Ptr) -> Vec:
    rows = [inputs + row * SPAN for row in range(total.rows)]
    size = STEP * total.lanes
    return dot_bytes(total, lambda step: load(weights + step * size, size), rows, SPAN // STEP, 4)


@Kernel
def multiply_bytes(a: _Dots, task: int, scratch: Ptr) -> None:
    total = full(0, I32, a.lanes, a.rows)
    for _ in range(a.repeats):
        total = _add_span(total, a.weights, a.inputs)
    store(a.out + task * a.rows * a.lanes, total, a.lanes)


def count_byte_products(repeats: int) -> int:
    """Every thread multiplies one span of ones `repeats` times, with nothing to unpack or scale. Returns the sum."""
    rows, panels = byte_tile(settings().target)
    threads = settings().threads
    weights = torch.ones(SPAN, panels * PANEL, dtype=torch.uint8)
    inputs = torch.ones(rows, SPAN, dtype=torch.int8)
    out = torch.empty(threads, rows, panels * PANEL, dtype=torch.int32)
    arguments = _Dots(repeats=repeats, weights=weights, inputs=inputs, out=out, rows=rows, lanes=panels * PANEL)
    multiply_bytes.launch(threads, arguments)
    return int(out.numpy().sum(dtype="int64"))
