"""Chooses the tile and the number of splits, from shapes alone."""

from typing import NamedTuple

import torch
import triton.language as tl

from ....formats import Cache, Scoring, Sequences
from ..codec import pages_of
from ..runtime import Hardware, hardware, launch, most_tiles, power_of_two, view
from ..tensor_cores import TYPES
from .kernel import Batch, Scores, Tile, attend
from .merge import merge_splits

_SMALLEST = 16  # side of a tensor-core tile
_WIDEST_USUAL_HEAD = 256
_MOST_SPLITS = 64
_KEYS_FOR_A_SPLIT = 256
_SUMS_FOR_A_WARP = 2048  # more would not leave registers for the scores


class _Shape(NamedTuple):
    height: int
    keys: int
    warps: int
    stages: int


def _shape(gpu: Hardware, rows: int, key_width: int, value_width: int, shared: bool, operand: torch.dtype) -> _Shape:
    """`rows` is what a sequence has for one KV head, on average. If `shared`, the keys are the values."""
    exact = operand == torch.float32
    wide = value_width > _WIDEST_USUAL_HEAD
    height = min(power_of_two(rows), 8 * _SUMS_FOR_A_WARP // value_width, 32 if exact else 128)
    height = max(height, _SMALLEST)
    keys = 32 if wide else 64
    buffers = 2
    size = 8 if exact else 2  # three products in TF32 keep two parts of each float32
    # Decoding also hides the memory's latency behind other programs, so two must fit a processor.
    budget = gpu.shared_bytes // 2 if height == _SMALLEST and not wide else gpu.shared_bytes

    def needed() -> int:
        return size * (height * (key_width + keys) + buffers * keys * (key_width + value_width * (not shared)))

    while needed() > budget and keys > _SMALLEST:
        keys //= 2
    while needed() > budget and (height, buffers) != (_SMALLEST, 1):
        height, buffers = (height // 2, buffers) if height > _SMALLEST else (height, 1)
    # Page numbers are loaded ahead of the keys, which takes a second stage for each buffer. Hopper's tall tiles get
    # one buffer beyond those.
    stages = 2 * (buffers - (gpu.capability >= 90 and height >= 64)) + 1
    return _Shape(height, keys, 8 if wide or height * value_width > 4 * _SUMS_FOR_A_WARP else 4, stages)


def paged_attention(
    q: torch.Tensor,
    k_cache: Cache,
    q_tail: torch.Tensor | None,
    k_tail: Cache | None,
    v_cache: Cache,
    sequences: Sequences,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    tokens, heads, _ = q.shape
    _, kv_heads, page_size, _ = k_cache.shape
    count, pages = sequences.page_table.shape
    if not tokens:
        return
    floats = {x.dtype for x in (q, q_tail, k_cache, k_tail, v_cache) if isinstance(x, torch.Tensor)}
    operand = q.dtype if len(floats) == 1 else torch.float32
    group = heads // kv_heads
    shared = v_cache is k_cache
    keys = pages_of(k_cache, _SMALLEST)
    values = pages_of(v_cache, _SMALLEST)
    tail = None if k_tail is None else pages_of(k_tail, _SMALLEST)
    gpu = hardware(q.device)
    key_width = keys.WIDTH.value + (tail.WIDTH.value if tail else 0)
    shape = _shape(gpu, -(-tokens * group // count), key_width, values.WIDTH.value, shared, operand)

    tiles = most_tiles(tokens * group, count, shape.height)
    busy = max(-(-tokens * group // shape.height), min(count, tokens)) * kv_heads
    wanted = gpu.processors * (4 if shape.height <= 32 else 1) // busy
    splits = max(min(wanted, pages * page_size // _KEYS_FOR_A_SPLIT, _MOST_SPLITS), 1)
    parts = out
    part_lse = lse
    if splits > 1:
        parts, part_lse = (q.new_empty((splits, *s), dtype=torch.float32) for s in (out.shape, out.shape[:2]))

    scale, softcap, slopes, bias, *reach = scoring
    launch(
        attend,
        (tiles, kv_heads, splits),
        view(q),
        keys,
        view(q_tail),
        tail,
        None if shared else values,
        Batch(count, *map(view, sequences)),
        Scores(scale, softcap, view(slopes), view(bias), *reach),
        view(parts, 4),
        view(part_lse, 3),
        Tile(*map(tl.constexpr, (shape.height, shape.keys, group, TYPES[operand]))),
        warps=shape.warps,
        stages=shape.stages,
    )
    if splits > 1 and part_lse is not None:
        merge_splits(parts, part_lse, out, lse)
