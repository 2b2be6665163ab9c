"""Merges attention states (output and log-sum-exp) over disjoint sets of keys, as flash decoding's reduction does."""

import torch
import triton
import triton.language as tl

from ..runtime import Tiling, View, address, count_of, find_tile, launch, load, store, tile_of, tiling, view
from .kernel import Batch, Results, of_sequence
from .schedule import Schedule

_NEG_INF = tl.constexpr(float("-inf"))
_SPLITS = tl.constexpr(16)  # merged at a time
_WIDTH = tl.constexpr(128)  # channels that a program merges


@triton.jit
def _merge_splits(
    batch: Batch, schedule: Schedule, results: Results, gqa_ratio: tl.tensor, head_dim: tl.tensor
) -> None:
    """The grid is (rows of the sequences that are split, KV heads, runs of channels)."""
    sequence, row = find_tile(schedule.merge_starts, count_of(batch.sequences), tl.program_id(0), 1, 1)
    if sequence >= count_of(batch.sequences):
        return
    kv_head = tl.program_id(1)
    channels = tl.program_id(2) * _WIDTH + tl.arange(0, _WIDTH)[None, :]
    splits = of_sequence(schedule.splits, sequence).to(tl.int32)
    first_partial = of_sequence(schedule.partial_starts, sequence) + row * splits
    max_lse = tl.cast(_NEG_INF, tl.float32)
    total = tl.cast(0, tl.float32)
    merged = tl.zeros((1, _WIDTH), tl.float32)
    for first in range(0, splits, _SPLITS):
        split = first + tl.arange(0, _SPLITS)[:, None]
        lses = tl.load(address(results.partial_lse, (first_partial + split, kv_head)), split < splits, _NEG_INF)
        new_max = tl.maximum(max_lse, tl.max(lses))
        shift = tl.where(new_max == _NEG_INF, 0.0, new_max)
        weights = tl.exp(lses - shift)
        correction = tl.exp(max_lse - shift)
        exists = (lses != _NEG_INF) & (channels < head_dim)
        values = load(results.partial_out, (first_partial + split, kv_head, channels), exists)
        merged = merged * correction + tl.sum(weights * values, 0, keep_dims=True)
        total = total * correction + tl.sum(weights)
        max_lse = new_max
    token = of_sequence(batch.query_starts, sequence) + row // gqa_ratio
    head = kv_head * gqa_ratio + row % gqa_ratio
    store(results.out, (token, head, channels), merged * tl.where(total == 0, 0.0, 1 / total), channels < head_dim)
    if results.lse is not None:
        store(results.lse, (token, head), max_lse + tl.log(total), tl.program_id(2) == 0)


def merge_splits(batch: Batch, schedule: Schedule, results: Results, rows: int) -> None:
    """Merges the partial results of up to so many `rows`."""
    _, kv_heads, head_dim = results.partial_out.pointer.shape
    gqa_ratio = results.out.pointer.shape[1] // kv_heads
    launch(_merge_splits, (rows, kv_heads, -(-head_dim // _WIDTH.value)), batch, schedule, results, gqa_ratio, head_dim)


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
