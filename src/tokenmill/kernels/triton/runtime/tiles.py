"""Which rows a program works on. The grid follows from shapes alone, and programs without work leave at once."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ....formats import Routing
from .launch import power_of_two
from .views import View, address, fetch, view

_VALUES = 2048  # in a tile, unless one row is longer
_LONGEST_ROW = 1 << 16  # that a program holds in its registers
_SEGMENTS = tl.constexpr(256)  # looked through at a time


class Tiling(NamedTuple):
    """A matrix, cut into tiles of HEIGHT by WIDTH."""

    rows: int
    width: int
    HEIGHT: Any
    WIDTH: Any

    @property
    def grid(self) -> tuple[int]:
        return (-(-self.rows // self.HEIGHT.value) * max(-(-self.width // self.WIDTH.value), 1),)

    @property
    def warps(self) -> int:
        return int(min(max(self.HEIGHT.value * self.WIDTH.value // 512, 4), 16))


def tiling(rows: int, width: int, *, whole_rows: bool = False, at_least: int = 1, values: int = _VALUES) -> Tiling:
    if whole_rows and width > _LONGEST_ROW:
        raise ValueError(f"on a GPU this operator takes rows of up to {_LONGEST_ROW} values, not {width}")
    columns = power_of_two(width if whole_rows else min(width, values // 2), at_least)
    return Tiling(rows, width, tl.constexpr(max(values // columns, 1)), tl.constexpr(columns))


@triton.jit
def tile_of(tiles: Tiling, program: tl.tensor) -> tl.tuple:
    """(rows [HEIGHT, 1], columns [1, WIDTH], whether each row exists, whether each column does)"""
    across = tl.maximum((tiles.width + tiles.WIDTH - 1) // tiles.WIDTH, 1)
    rows = (program // across).to(tl.int64) * tiles.HEIGHT + tl.arange(0, tiles.HEIGHT)[:, None]
    columns = (program % across).to(tl.int64) * tiles.WIDTH + tl.arange(0, tiles.WIDTH)[None, :]
    return rows, columns, rows < tiles.rows, columns < tiles.width


class Routes(NamedTuple):
    offsets: View | None
    sources: View | None
    experts: int
    BITS: Any  # of an expert's number


def routes_of(routing: Routing) -> Routes:
    experts = 1 if routing.offsets is None else routing.offsets.shape[0] - 1
    return Routes(view(routing.offsets), view(routing.sources), experts, tl.constexpr(max(experts - 1, 0).bit_length()))


@triton.jit
def routed(routes: Routes, rows: tl.tensor, held: tl.tensor) -> tl.tuple:
    """For each output row: (its input row, its expert, whether it is to be written)"""
    experts = tl.zeros_like(rows)
    sources = rows
    if routes.offsets is not None:
        first = tl.load(routes.offsets.pointer)
        last = tl.load(address(routes.offsets, (routes.experts,)))
        held = held & (first <= rows) & (rows < last)
        for bit in tl.static_range(routes.BITS - 1, -1, -1):
            later = experts + (1 << bit)
            exists = later < routes.experts
            experts = tl.where(exists & (fetch(routes.offsets, (later,), exists) <= rows), later, experts)
    if routes.sources is not None:
        sources = fetch(routes.sources, (rows,), held).to(tl.int64)
    return sources, experts, held


def most_tiles(rows: int, segments: int, height: int) -> int:
    """That `find_tile` can hand out, however the rows are divided."""
    return min(rows, (rows + segments * (height - 1)) // height)


@triton.jit
def find_tile(starts: View, segments: tl.tensor, tile: tl.tensor, UNIT: tl.constexpr, HEIGHT: tl.constexpr) -> tl.tuple:
    """Segment s has UNIT rows for each index from `starts[s]` to `starts[s + 1]`, and begins a new tile.

    Returns (the segment of `tile`, or `segments` if there is none; the tile's first row within it).
    """
    segment = 0
    before = 0
    total = 0
    for first in range(0, segments, _SEGMENTS):
        each = first + tl.arange(0, _SEGMENTS)
        exists = each < segments
        sizes = (fetch(starts, (each + 1,), exists) - fetch(starts, (each,), exists)).to(tl.int32)
        tiles = (sizes * UNIT + HEIGHT - 1) // HEIGHT
        passed = exists & (total + tl.cumsum(tiles, 0) <= tile)
        segment += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, tiles, 0))
        total += tl.sum(tiles)
    return segment, (tile - before) * HEIGHT
