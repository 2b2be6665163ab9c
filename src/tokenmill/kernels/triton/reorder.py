"""Permuting the values within rows."""

import torch
import triton
import triton.language as tl

from ...formats import Routing
from .runtime import Routes, Tiling, View, fetch, launch, routed, routes_of, store, tile_of, tiling, view


@triton.jit
def _reorder(tiles: Tiling, routes: Routes, x: View, order: View, out: View) -> None:
    rows, columns, held, inside = tile_of(tiles, tl.program_id(0))
    sources, experts, held = routed(routes, rows, held)
    mask = held & inside
    store(out, (rows, columns), fetch(x, (sources, fetch(order, (experts, columns), mask)), mask), mask)


def reorder(x: torch.Tensor, order: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    tiles = tiling(*out.shape)
    launch(_reorder, tiles.grid, tiles, routes_of(routing), view(x), view(order, 2), view(out))
