"""Moving rows between tensors: gathering, scattering, and adding into a view."""

import itertools
from typing import Any, NamedTuple

import torch

from .jit import Kernel
from .rows import WIDTH, Share, fetch_rows, is_huge, move_row, rows_for, upcoming_row
from .simd import CACHE_LINE, U8, Buffer, Ptr, inline, load_part, prefetch, store_part, view

_PIECE = 1 << 14  # elements; long rows are cut up, so that threads can share even one


class _Index(NamedTuple):
    """[outer, inner, rows]. It repeats along the first two where it is shorter than the data."""

    data: Buffer
    outer_stride: int
    inner_stride: int
    outer: int
    inner: int


class _Side(NamedTuple):
    """[outer, inner, rows, width]"""

    data: Buffer
    outer_stride: int
    inner_stride: int
    row_stride: int
    picks: _Index | None


class _Move(NamedTuple):
    share: Share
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
    picks = side.picks
    at = (
        row
        if picks is None
        else picks.data[i % picks.outer * picks.outer_stride + j % picks.inner * picks.inner_stride + row]
    )
    return side.data + i * side.outer_stride + j * side.inner_stride + at * side.row_stride  # type: ignore[no-any-return]


@inline
def _ends(a: _Move, number: int) -> tuple[Ptr, Ptr]:
    """Where a piece goes to, and where it comes from."""
    start = number % a.pieces * _PIECE
    line = number // a.pieces
    i = line // a.rows // a.inner
    j = line // a.rows % a.inner
    row = line % a.rows
    return _row_of(a.target, i, j, row) + start, _row_of(a.source, i, j, row) + start


@Kernel
def move_pieces(a: _Move, task: int, scratch: Ptr) -> None:
    for number in rows_for(a.share, task):
        target, source = _ends(a, number)
        upcoming = _ends(a, upcoming_row(a.share, number))
        count = min(_PIECE, a.width - number % a.pieces * _PIECE)
        if a.add:
            for k in range(0, count, WIDTH):
                fetch_rows(upcoming, k, WIDTH)
                total = load_part(target + k, WIDTH, count - k) + load_part(source + k, WIDTH, count - k)
                store_part(target + k, total, count - k)
        else:
            move_row(target, source, count, upcoming, a.huge)


def _side(x: torch.Tensor, picks: torch.Tensor | None) -> Any:
    outer, inner, row, _ = x.stride()
    return _Side(x, outer, inner, row, None if picks is None else _Index(picks, *picks.stride()[:2], *picks.shape[:2]))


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
    share = Share.of(outer * inner * rows * pieces, min(width, _PIECE))
    sides = _side(source, source_rows), _side(target, target_rows)
    huge = is_huge(outer * inner * rows * width * target.element_size())
    move_pieces.launch(share.tasks, _Move(share, inner, rows, width, pieces, *sides, add, huge))


def _in_runs(source: torch.Tensor, target: torch.Tensor) -> list[torch.Tensor]:
    """Views [..., pages, run] of both, of rank 4 or more, where a run is as much as is contiguous in both."""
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


class _Touch(NamedTuple):
    share: Share
    data: Buffer
    size: int


@Kernel
def fetch_bytes(a: _Touch, task: int, scratch: Ptr) -> None:
    for piece in rows_for(a.share, task):
        for i in range(piece * _PIECE, min((piece + 1) * _PIECE, a.size), CACHE_LINE):
            prefetch(view(a.data, U8) + i)


def preload(weight: torch.Tensor, size: int) -> None:
    share = Share.of(-(-size // _PIECE), _PIECE)
    fetch_bytes.launch(share.tasks, _Touch(share, weight, size))
