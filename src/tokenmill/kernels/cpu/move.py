"""Moves rows between tensors: gather, scatter, adding into a view, and copying pages of a cache."""

import itertools
from typing import Any, NamedTuple

import torch

from .jit import Kernel
from .rows import WIDTH, Grid, is_huge, move_row, prefetch_rows, row_to_prefetch, task_rows
from .simd import CACHE_LINE, U8, Buffer, Ptr, inline, load_part, prefetch, store_part, view

_PIECE = 1 << 14  # elements; long rows are cut up, so that threads can share even one


class _Index(NamedTuple):
    """Row indices [outer, inner, rows], which repeat along the first two dimensions where the data is longer."""

    data: Buffer
    outer_stride: int
    inner_stride: int
    outer: int
    inner: int


class _Side(NamedTuple):
    """The source or the target [outer, inner, rows, width] of a move, with the indices of its rows if it has any."""

    data: Buffer
    outer_stride: int
    inner_stride: int
    row_stride: int
    indices: _Index | None


class _Move(NamedTuple):
    grid: Grid
    inner: int
    rows: int
    width: int
    pieces: int
    source: _Side
    target: _Side
    add: bool
    huge: int


@inline
def _row_of(side: _Side, i: int, j: int, row: int) -> Ptr:
    indices = side.indices
    at = (
        row
        if indices is None
        else indices.data[i % indices.outer * indices.outer_stride + j % indices.inner * indices.inner_stride + row]
    )
    return side.data + i * side.outer_stride + j * side.inner_stride + at * side.row_stride  # type: ignore[no-any-return]


@inline
def _ends(a: _Move, number: int) -> tuple[Ptr, Ptr]:
    """Returns the target address and the source address of a piece."""
    start = number % a.pieces * _PIECE
    line = number // a.pieces
    i = line // a.rows // a.inner
    j = line // a.rows % a.inner
    row = line % a.rows
    return _row_of(a.target, i, j, row) + start, _row_of(a.source, i, j, row) + start


@Kernel
def move_pieces(a: _Move, task: int, scratch: Ptr) -> None:
    for number in task_rows(a.grid, task):
        target, source = _ends(a, number)
        upcoming = _ends(a, row_to_prefetch(a.grid, number))
        count = min(_PIECE, a.width - number % a.pieces * _PIECE)
        if a.add:
            for k in range(0, count, WIDTH):
                prefetch_rows(upcoming, k, WIDTH)
                total = load_part(target + k, WIDTH, count - k) + load_part(source + k, WIDTH, count - k)
                store_part(target + k, total, count - k)
        else:
            move_row(target, source, count, upcoming, a.huge)


def _side(x: torch.Tensor, indices: torch.Tensor | None) -> Any:
    outer, inner, row, _ = x.stride()
    index = None
    if indices is not None:
        index = _Index(
            data=indices,
            outer_stride=indices.stride(0),
            inner_stride=indices.stride(1),
            outer=indices.shape[0],
            inner=indices.shape[1],
        )
    return _Side(data=x, outer_stride=outer, inner_stride=inner, row_stride=row, indices=index)


def move_rows(
    source: torch.Tensor,
    source_rows: torch.Tensor | None,
    target_rows: torch.Tensor | None,
    add: bool,
    target: torch.Tensor,
) -> None:
    outer, inner, rows, width = source.shape
    rows = rows if source_rows is None else source_rows.shape[2]
    pieces = -(-width // _PIECE)
    grid = Grid.of(outer * inner * rows * pieces, min(width, _PIECE))
    arguments = _Move(
        grid=grid,
        inner=inner,
        rows=rows,
        width=width,
        pieces=pieces,
        source=_side(source, source_rows),
        target=_side(target, target_rows),
        add=add,
        huge=is_huge(outer * inner * rows * width * target.element_size()),
    )
    move_pieces.launch(grid.tasks, arguments)


def _in_runs(source: torch.Tensor, target: torch.Tensor) -> list[torch.Tensor]:
    """Returns views [..., pages, run] of both, of rank 4 or more, where a run is as much as is contiguous in both."""
    run = 1
    outer: list[int] = []
    for dim in sorted(range(1, target.ndim), key=target.stride):
        if source.stride(dim) == target.stride(dim) == run:
            run *= target.shape[dim]
        elif target.shape[dim] > 1:
            outer.insert(0, dim)
    dims = [*outer, 0]
    missing = [1] * max(2 - len(outer), 0)
    return [
        x.as_strided([*missing, *(x.shape[d] for d in dims), run], [*missing, *(x.stride(d) for d in dims), 1])
        for x in (source, target)
    ]


def copy_pages(source: torch.Tensor | None, sources: torch.Tensor, targets: torch.Tensor, target: torch.Tensor) -> None:
    source, target = _in_runs(target if source is None else source, target)
    for index in itertools.product(*map(range, target.shape[:-4])):
        move_rows(source[index], sources[None, None], targets[None, None], False, target[index])


class _Preload(NamedTuple):
    grid: Grid
    data: Buffer
    size: int


@Kernel
def fetch_bytes(a: _Preload, task: int, scratch: Ptr) -> None:
    for piece in task_rows(a.grid, task):
        for i in range(piece * _PIECE, min((piece + 1) * _PIECE, a.size), CACHE_LINE):
            prefetch(view(a.data, U8) + i)


def preload(weight: torch.Tensor, size: int) -> None:
    grid = Grid.of(-(-size // _PIECE), _PIECE)
    fetch_bytes.launch(grid.tasks, _Preload(grid, weight, size))
