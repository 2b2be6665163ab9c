"""The fast Walsh-Hadamard transform.

A block is `order` runs: Paley's matrix mixes the runs, and butterflies mix within each.
"""

import functools

import torch
import triton
import triton.language as tl

from ...formats.paley import paley_matrix
from .runtime import Tiling, View, launch, load, store, tile_of, tiling, view


@triton.jit
def _hadamard(
    tiles: Tiling,
    x: View,
    blocks: tl.tensor,
    paley: View | None,
    scale: tl.tensor,
    out: View,
    ORDER: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    RUN: tl.constexpr = 1 << STAGES
    each, places, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    rows = each // blocks
    first = each % blocks * (ORDER * RUN)
    if paley is None:
        y = load(x, (rows, first + places), row_mask & col_mask)
    else:
        y = tl.zeros((tiles.BLOCK_M, tiles.BLOCK_N), tl.float32)
        for run in range(ORDER):
            signs = load(paley, (run, places // RUN), col_mask)
            y += signs * load(x, (rows, first + run * RUN + places % RUN), row_mask & col_mask)
    RUNS: tl.constexpr = tiles.BLOCK_M * tiles.BLOCK_N // RUN
    for _ in tl.static_range(STAGES):  # each mixes along the lowest bit of the index, and moves that bit to the top
        even, odd = tl.split(tl.reshape(y, (RUNS, RUN // 2, 2)))
        y = tl.permute(tl.join(even + odd, even - odd), (0, 2, 1))
    tl.debug_barrier()  # the output may be the input
    store(out, (rows, first + places), scale * tl.reshape(y, (tiles.BLOCK_M, tiles.BLOCK_N)), row_mask & col_mask)


@functools.cache
def _paley(order: int, device: torch.device) -> torch.Tensor | None:
    return paley_matrix(order).to(device) if order > 1 else None


def hadamard(x: torch.Tensor, order: int, run: int, scale: float, out: torch.Tensor) -> None:
    blocks = x.shape[1] // (order * run)
    tiles = tiling(x.shape[0] * blocks, order * run, whole_rows=True)
    arguments = view(x), blocks, view(_paley(order, x.device)), scale, view(out), order, run.bit_length() - 1
    launch(_hadamard, tiles.grid, tiles, *arguments, warps=tiles.warps)
