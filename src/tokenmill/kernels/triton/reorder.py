"""Permutes the values within rows, for weights that were quantised in activation order (GPTQ's act-order)."""

import torch
import triton
import triton.language as tl

from ...formats import Routing
from .runtime import Routes, Tiling, View, launch, load_raw, routed, routes_of, store, tile_of, tiling, view


@triton.jit
def _reorder(tiles: Tiling, routes: Routes, x: View, order: View, out: View) -> None:
    rows, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    sources, experts, row_mask = routed(routes, rows, row_mask)
    mask = row_mask & col_mask
    store(out, (rows, columns), load_raw(x, (sources, load_raw(order, (experts, columns), mask)), mask), mask)


def reorder(x: torch.Tensor, order: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    tiles = tiling(*out.shape)
    launch(_reorder, tiles.grid, tiles, routes_of(routing), view(x), view(order, 2), view(out))
