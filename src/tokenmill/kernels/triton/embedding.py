"""Gathering rows."""

import torch
import triton
import triton.language as tl

from ...formats import SPAN, PackedWeight
from .matmul.operands import Operand, operand_of, read_factors, read_tile
from .runtime import Tiling, View, fetch, launch, store, tile_of, tiling, view


@triton.jit
def _embedding(tiles: Tiling, ids: View, first_id: tl.tensor, vocabulary: tl.tensor, w: Operand, out: View) -> None:
    tokens, columns, held, inside = tile_of(tiles, tl.program_id(0))
    rows = fetch(ids, (tokens,), held).to(tl.int64) - first_id
    known = held & (rows >= 0) & (rows < vocabulary)
    start = tl.program_id(0) % tl.cdiv(tiles.width, tiles.WIDTH) * tiles.WIDTH
    y = read_tile(w, 0, rows, known, start, tiles.width, tiles.WIDTH)
    if w.scales is not None:
        y = y.to(tl.float32) * read_factors(w, w.scales, 0, rows, columns, known & inside)
    if w.minimums is not None:
        y += read_factors(w, w.minimums, 0, rows, columns, known & inside)
    store(out, (tokens, columns), y, held & inside)


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None, out: torch.Tensor) -> None:
    tiles = tiling(*out.shape, at_least=SPAN)
    launch(_embedding, tiles.grid, tiles, view(ids), first_id or 0, weight.shape[0], operand_of(weight), view(out))
