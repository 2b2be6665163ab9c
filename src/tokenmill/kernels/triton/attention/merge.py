"""Attention over disjoint sets of keys together, from that over each."""

import torch
import triton
import triton.language as tl

from ..runtime import Tiling, View, address, launch, load, power_of_two, store, tile_of, tiling, view

_NEVER = tl.constexpr(float("-inf"))
_VALUES = 4096  # in a tile of all splits


@triton.jit
def _merge_splits(
    parts: View,
    part_lse: View,
    splits: tl.tensor,
    size: tl.tensor,
    out: View,
    lse: View | None,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1)
    split = tl.arange(0, SPLITS)[:, None]
    channels = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    sums = tl.load(address(part_lse, (split, token, head)), split < splits, _NEVER)
    peak = tl.max(sums)
    weights = tl.exp(sums - tl.where(peak == _NEVER, 0.0, peak))
    total = tl.sum(weights)
    values = load(parts, (split, token, head, channels), (sums != _NEVER) & (channels < size))
    mixed = tl.sum(weights * values, 0, keep_dims=True) * tl.where(total == 0, 0.0, 1 / total)
    store(out, (token, head, channels), mixed, channels < size)
    if lse is not None:
        store(lse, (token, head), peak + tl.log(total), tl.program_id(2) == 0)


def merge_splits(parts: torch.Tensor, part_lse: torch.Tensor, out: torch.Tensor, lse: torch.Tensor | None) -> None:
    splits, tokens, heads, size = parts.shape
    height = power_of_two(splits, 8)
    width = min(power_of_two(size), _VALUES // height)
    tensors = view(parts), view(part_lse), splits, size, view(out), view(lse)
    launch(_merge_splits, (tokens, heads, -(-size // width)), *tensors, height, width)


@triton.jit
def _merge_attention(
    tiles: Tiling, heads: tl.tensor, first: View, first_lse: View, second: View, second_lse: View, out: View, lse: View
) -> None:
    each, channels, held, inside = tile_of(tiles, tl.program_id(0))
    token = each // heads
    head = each % heads
    one = load(first_lse, (token, head), held)
    other = load(second_lse, (token, head), held)
    peak = tl.maximum(one, other)
    base = tl.where(peak == _NEVER, 0.0, peak)
    weight = tl.exp(one - base)
    other_weight = tl.exp(other - base)
    place = (token, head, channels)
    mixed = weight * load(first, place, held & inside & (one != _NEVER))
    mixed += other_weight * load(second, place, held & inside & (other != _NEVER))
    total = weight + other_weight
    tl.debug_barrier()  # the outputs may be either side's
    store(out, place, mixed * tl.where(total == 0, 0.0, 1 / total), held & inside)
    store(lse, (token, head), peak + tl.log(total), held)


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    tokens, heads, size = out.shape
    tiles = tiling(tokens * heads, size, whole_rows=True)
    tensors = (first, first_lse, second, second_lse, out, lse)
    launch(_merge_attention, tiles.grid, tiles, heads, *map(view, tensors), warps=tiles.warps)
