"""What row-wise kernels share: views of matrices, the launch grid, routing by expert, and prefetching."""

import math
from typing import Any, NamedTuple

import torch

from ...formats import Routing
from ...runtime import settings
from .simd import (
    CACHE_LINE,
    F32,
    U8,
    Buffer,
    Ptr,
    Vec,
    any_lane,
    full,
    inline,
    is_aligned,
    item,
    load,
    load_part,
    max_lanes,
    maximum,
    prefetch,
    primitive,
    register_lanes,
    store_around_cache,
    store_part,
    view,
)

# Lanes of a row's vector on every target, so that sums have one order everywhere. LLVM splits it over registers.
WIDTH = 16
MIN_PARALLEL_WORK = 1 << 16  # multiplications that are worth waking another thread for
_PREFETCH_ELEMENTS = 2048
_TASKS_PER_THREAD = 8
_ELEMENTS_PER_TASK = 8192  # less work than this is not worth handing to another thread


def sweep_lanes() -> int:
    """Returns the vector width for elementwise work. Several registers at once keep long chains in flight."""
    return 4 * register_lanes()


class Rows(NamedTuple):
    """A matrix whose rows are contiguous."""

    data: Buffer
    stride: int


def rows_of(matrix: torch.Tensor | None) -> Any:
    return None if matrix is None else Rows(matrix, matrix.stride(0))


@inline
def row_at(rows: Rows, row: int) -> Ptr:
    return rows.data + row * rows.stride  # type: ignore[no-any-return]


@inline
def row_if_any(rows: Rows | None, row: int) -> Ptr | None:
    return None if rows is None else row_at(rows, row)


class Grid(NamedTuple):
    """The launch grid of a row-wise kernel, which says how its rows are divided among tasks."""

    rows: int
    rows_per_task: int
    ahead: int  # rows between the one being worked on and the one being prefetched

    @classmethod
    def of(cls, rows: int, elements_per_row: int) -> "Grid":
        even = rows // (_TASKS_PER_THREAD * settings().threads)
        size = max(elements_per_row, 1)
        return cls(
            rows=rows, rows_per_task=max(even, _ELEMENTS_PER_TASK // size, 1), ahead=-(-_PREFETCH_ELEMENTS // size)
        )

    @property
    def tasks(self) -> int:
        return -(-self.rows // self.rows_per_task)


@inline
def task_rows(grid: Grid, task: int) -> range:
    return range(task * grid.rows_per_task, min((task + 1) * grid.rows_per_task, grid.rows))


class Route(NamedTuple):
    """The kernel's view of `Routing`."""

    offsets: Buffer | None
    sources: Buffer | None
    experts: int

    @classmethod
    def of(cls, routing: Routing) -> "Route":
        return cls(*routing, 0 if routing.offsets is None else routing.offsets.shape[0] - 1)


@inline
def expert_of(route: Route, row: int) -> int:
    """Returns the expert that owns `row`: -1 if none does, and 0 if there are no experts."""
    if route.offsets is None:
        return 0
    low = 0  # a binary search for how many offsets are at most `row`
    high = route.experts + 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if route.offsets[middle] <= row else (low, middle)
    return low - 1 if low <= route.experts else -1


@inline
def source_of(route: Route, row: int) -> int:
    return row if route.sources is None else route.sources[row]


def per_expert_rows(vectors: torch.Tensor | None) -> Any:
    """Returns `Rows` with a vector for each expert, from [experts, width] or from one [width] for all."""
    return None if vectors is None else Rows(vectors, 0 if vectors.ndim == 1 else vectors.stride(0))


@inline
def row_to_prefetch(grid: Grid, row: int) -> int:
    """Returns the row to prefetch while working on `row`."""
    return min(row + grid.ahead, grid.rows - 1)


@primitive
def prefetch_rows(rows: tuple[Ptr | None, ...], start: int, count: int) -> None:
    """Prefetches `count` elements from `start` on, in each row that is not None.

    A kernel that passes over a row twice prefetches half of an upcoming one in each pass, so memory is never idle.
    """
    for row in rows:
        if row is not None:
            prefetch(row + start, count)


@inline
def convert_row(to: Ptr, source: Ptr, count: int) -> None:
    for i in range(0, count, WIDTH):
        store_part(to + i, load_part(source + i, WIDTH, count - i), count - i)


@inline
def move_row(to: Ptr, source: Ptr, count: int, upcoming: tuple[Ptr, Ptr], huge: int) -> None:
    """Copies a row, bit for bit if the types are equal, and prefetches the `upcoming` (to, source).

    A `huge` result would not stay in the cache anyway, so it is written with non-temporal stores.
    """
    if to.dtype != source.dtype:
        for i in range(0, count, 2 * WIDTH):
            prefetch_rows(upcoming, i, 2 * WIDTH)
            store_part(to + i, load_part(source + i, 2 * WIDTH, count - i), count - i)
        return
    size = count * to.dtype.size
    done = 0
    if huge and is_aligned(to):
        done = size // CACHE_LINE * CACHE_LINE
        for i in range(0, done, CACHE_LINE):
            prefetch(view(upcoming[1], U8) + i)
            store_around_cache(view(to, U8) + i, load(view(source, U8) + i, CACHE_LINE))
    for i in range(done, size, CACHE_LINE):
        prefetch_rows((view(upcoming[0], U8), view(upcoming[1], U8)), i, 1)
        store_part(view(to, U8) + i, load_part(view(source, U8) + i, CACHE_LINE, size - i), size - i)


def is_huge(written_bytes: int) -> int:
    """Returns 1 if a result should bypass the cache, and else 0. A bool would compile a kernel twice."""
    return int(written_bytes >= 32 << 20)


@inline
def row_max(row: Ptr, count: int) -> Vec:
    """Returns the largest of the row's first `count` values, ignoring NaN."""
    maxima = full(-math.inf, F32, 2 * WIDTH)
    for i in range(0, count, 2 * WIDTH):
        maxima = maximum(load_part(row + i, 2 * WIDTH, count - i, -math.inf), maxima)
    return max_lanes(maxima)


@inline
def first_index(row: Ptr, value: Vec) -> int:
    """Returns the first index of `value`, which must be in the row. A vector of readable memory must follow the row."""
    i = 0
    while not any_lane(load(row + i, WIDTH) == value):
        i += WIDTH
    while row[i] != item(value):
        i += 1
    return i
