"""Maps programs to tiles of rows. The grid follows from shapes alone, and programs without work leave at once."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....formats import Routing
from .launch import next_power_of_two
from .variants import count_of, varying
from .views import View, address, load_raw, view

_VALUES = 2048  # in a tile, unless one row is longer
_MAX_ROW_WIDTH = 1 << 16  # that a program holds in its registers
_SEGMENTS = tl.constexpr(256)  # looked through at a time


class Tiling(NamedTuple):
    """A matrix, cut into tiles of BLOCK_M rows by BLOCK_N columns."""

    rows: int  # as `varying` passes them
    width: int
    BLOCK_M: Any
    BLOCK_N: Any

    @property
    def grid(self) -> tuple[int]:
        return (-(-count_of.fn(self.rows) // self.BLOCK_M.value) * max(-(-self.width // self.BLOCK_N.value), 1),)

    @property
    def warps(self) -> int:
        return int(min(max(self.BLOCK_M.value * self.BLOCK_N.value // 512, 4), 16))


def tiling(rows: int, width: int, *, whole_rows: bool = False, at_least: int = 1, values: int = _VALUES) -> Tiling:
    if whole_rows and width > _MAX_ROW_WIDTH:
        raise ValueError(f"on a GPU this operator takes rows of up to {_MAX_ROW_WIDTH} values, not {width}")
    columns = next_power_of_two(width if whole_rows else min(width, values // 2), at_least)
    return Tiling(
        rows=varying(rows), width=width, BLOCK_M=tl.constexpr(max(values // columns, 1)), BLOCK_N=tl.constexpr(columns)
    )


@triton.jit
def tile_of(tiles: Tiling, program: tl.tensor) -> tl.tuple:
    """Returns a program's rows [BLOCK_M, 1] and columns [1, BLOCK_N], and the masks of those that exist."""
    across = tl.maximum((tiles.width + tiles.BLOCK_N - 1) // tiles.BLOCK_N, 1)
    rows = (program // across).to(tl.int64) * tiles.BLOCK_M + tl.arange(0, tiles.BLOCK_M)[:, None]
    columns = (program % across).to(tl.int64) * tiles.BLOCK_N + tl.arange(0, tiles.BLOCK_N)[None, :]
    return rows, columns, rows < count_of(tiles.rows), columns < tiles.width


class Routes(NamedTuple):
    offsets: View | None
    sources: View | None
    experts: int
    BITS: Any  # of an expert's number


def routes_of(routing: Routing) -> Routes:
    experts = 1 if routing.offsets is None else routing.offsets.shape[0] - 1
    return Routes(
        offsets=view(routing.offsets),
        sources=view(routing.sources),
        experts=experts,
        BITS=tl.constexpr(max(experts - 1, 0).bit_length()),
    )


@triton.jit
def routed(routes: Routes, rows: tl.tensor, row_mask: tl.tensor) -> tl.tuple:
    """Returns each output row's input row and expert, and the mask of the rows that are to be written."""
    experts = tl.zeros_like(rows)
    sources = rows
    if routes.offsets is not None:
        first = tl.load(routes.offsets.pointer)
        last = tl.load(address(routes.offsets, (routes.experts,)))
        row_mask = row_mask & (first <= rows) & (rows < last)
        for bit in tl.static_range(routes.BITS - 1, -1, -1):
            later = experts + (1 << bit)
            exists = later < routes.experts
            experts = tl.where(exists & (load_raw(routes.offsets, (later,), exists) <= rows), later, experts)
    if routes.sources is not None:
        sources = load_raw(routes.sources, (rows,), row_mask).to(tl.int64)
    return sources, experts, row_mask


def max_tiles(rows: int, segments: int, height: int) -> int:
    """Returns the most tiles that `find_tile` can hand out, however the rows are divided among the segments."""
    return min(rows, (rows + segments * (height - 1)) // height)


@triton.jit
def find_tile(
    starts: View, segments: tl.tensor, tile: tl.tensor, ROWS_PER_INDEX: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """Returns the segment (a sequence or an expert) of `tile`, and the tile's first row within it.

    Segment s has ROWS_PER_INDEX rows for each index from `starts[s]` to `starts[s + 1]`, and begins a new tile. Past
    the last tile, the segment is `segments`.
    """
    segment = 0
    before = 0
    total = 0
    for first in range(0, segments, _SEGMENTS):
        each = first + tl.arange(0, _SEGMENTS)
        exists = each < segments
        sizes = (load_raw(starts, (each + 1,), exists) - load_raw(starts, (each,), exists)).to(tl.int32)
        tiles = (sizes * ROWS_PER_INDEX + BLOCK_M - 1) // BLOCK_M
        passed = exists & (total + tl.cumsum(tiles, 0) <= tile)
        segment += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, tiles, 0))
        total += tl.sum(tiles)
    return segment, (tile - before) * BLOCK_M
