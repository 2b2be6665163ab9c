"""Embedding lookup in a plain or a packed matrix."""

import torch
import triton
import triton.language as tl

from ...formats import SPAN, PackedWeight
from .matmul.operands import Operand, operand_of, read_scales, read_tile
from .runtime import Tiling, View, launch, load_raw, store, tile_of, tiling, view


@triton.jit
def _embedding(tiles: Tiling, ids: View, first_id: tl.tensor, vocab_size: tl.tensor, w: Operand, out: View) -> None:
    tokens, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    rows = load_raw(ids, (tokens,), row_mask).to(tl.int64) - first_id
    known = row_mask & (rows >= 0) & (rows < vocab_size)
    start = tl.program_id(0) % tl.cdiv(tiles.width, tiles.BLOCK_N) * tiles.BLOCK_N
    y = read_tile(w, 0, rows, known, start, tiles.width, tiles.BLOCK_N)
    if w.scales is not None:
        y = y.to(tl.float32) * read_scales(w, w.scales, 0, rows, columns, known & col_mask)
    if w.minimums is not None:
        y += read_scales(w, w.minimums, 0, rows, columns, known & col_mask)
    store(out, (tokens, columns), y, row_mask & col_mask)


def embedding(ids: torch.Tensor, weight: torch.Tensor | PackedWeight, first_id: int | None, out: torch.Tensor) -> None:
    tiles = tiling(*out.shape, at_least=SPAN)
    launch(_embedding, tiles.grid, tiles, view(ids), first_id or 0, weight.shape[0], operand_of(weight), view(out))
