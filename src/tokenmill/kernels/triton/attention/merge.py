"""Merges attention states (output and log-sum-exp) over disjoint sets of keys, as flash decoding's reduction does."""

import torch
import triton
import triton.language as tl

from ..runtime import Tiling, View, address, launch, load, next_power_of_two, store, tile_of, tiling, view

_NEG_INF = tl.constexpr(float("-inf"))
_VALUES = 4096  # in a tile of all splits


@triton.jit
def _merge_splits(
    split_out: View,
    split_lse: View,
    splits: tl.tensor,
    head_dim: tl.tensor,
    out: View,
    lse: View | None,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1)
    split = tl.arange(0, SPLITS)[:, None]
    channels = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    lses = tl.load(address(split_lse, (split, token, head)), split < splits, _NEG_INF)
    max_lse = tl.max(lses)
    weights = tl.exp(lses - tl.where(max_lse == _NEG_INF, 0.0, max_lse))
    total = tl.sum(weights)
    values = load(split_out, (split, token, head, channels), (lses != _NEG_INF) & (channels < head_dim))
    merged = tl.sum(weights * values, 0, keep_dims=True) * tl.where(total == 0, 0.0, 1 / total)
    store(out, (token, head, channels), merged, channels < head_dim)
    if lse is not None:
        store(lse, (token, head), max_lse + tl.log(total), tl.program_id(2) == 0)


def merge_splits(split_out: torch.Tensor, split_lse: torch.Tensor, out: torch.Tensor, lse: torch.Tensor | None) -> None:
    splits, tokens, heads, head_dim = split_out.shape
    height = next_power_of_two(splits, 8)
    width = min(next_power_of_two(head_dim), _VALUES // height)
    tensors = view(split_out), view(split_lse), splits, head_dim, view(out), view(lse)
    launch(_merge_splits, (tokens, heads, -(-head_dim // width)), *tensors, height, width)


@triton.jit
def _merge_attention(
    tiles: Tiling, heads: tl.tensor, first: View, first_lse: View, second: View, second_lse: View, out: View, lse: View
) -> None:
    each, channels, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    token = each // heads
    head = each % heads
    one = load(first_lse, (token, head), row_mask)
    other = load(second_lse, (token, head), row_mask)
    max_lse = tl.maximum(one, other)
    shift = tl.where(max_lse == _NEG_INF, 0.0, max_lse)
    weight = tl.exp(one - shift)
    other_weight = tl.exp(other - shift)
    place = (token, head, channels)
    merged = weight * load(first, place, row_mask & col_mask & (one != _NEG_INF))
    merged += other_weight * load(second, place, row_mask & col_mask & (other != _NEG_INF))
    total = weight + other_weight
    tl.debug_barrier()  # the outputs may be either side's
    store(out, place, merged * tl.where(total == 0, 0.0, 1 / total), row_mask & col_mask)
    store(lse, (token, head), max_lse + tl.log(total), row_mask)


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    tokens, heads, head_dim = out.shape
    tiles = tiling(tokens * heads, head_dim, whole_rows=True)
    tensors = (first, first_lse, second, second_lse, out, lse)
    launch(_merge_attention, tiles.grid, tiles, heads, *map(view, tensors), warps=tiles.warps)
