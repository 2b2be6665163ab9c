"""Chooses attention's tile and its number of splits (split-K), from shapes alone."""

from typing import NamedTuple

import torch
import triton.language as tl

from ....formats import Cache, Scoring, Sequences
from ..codec import pages_of
from ..runtime import Hardware, hardware, launch, max_tiles, next_power_of_two, view
from ..tensor_cores import TYPES
from .kernel import Batch, Scores, Tile, attend
from .merge import merge_splits

_MIN_TILE = 16  # side of a tensor-core tile
_MAX_COMMON_HEAD_DIM = 256
_MAX_SPLITS = 64
_KEYS_PER_SPLIT = 256
_ACCUMULATORS_PER_WARP = 2048  # more would not leave registers for the scores


class _Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


def _choose_config(gpu: Hardware, rows: int, qk_dim: int, v_dim: int, shared: bool, operand: torch.dtype) -> _Config:
    """Returns the largest tile that fits the GPU's shared memory, with its warps and pipeline stages.

    `rows` is what a sequence has for one KV head, on average. If `shared`, the keys are the values.
    """
    exact = operand == torch.float32
    wide = v_dim > _MAX_COMMON_HEAD_DIM
    block_m = min(next_power_of_two(rows), 8 * _ACCUMULATORS_PER_WARP // v_dim, 32 if exact else 128)
    block_m = max(block_m, _MIN_TILE)
    block_n = 32 if wide else 64
    buffers = 2
    element_bytes = 8 if exact else 2  # three matmuls in TF32 keep two parts of each float32
    # Decoding also hides the memory's latency behind other programs, so two must fit an SM.
    budget = gpu.shared_bytes // 2 if block_m == _MIN_TILE and not wide else gpu.shared_bytes

    def shared_bytes() -> int:
        return element_bytes * (block_m * (qk_dim + block_n) + buffers * block_n * (qk_dim + v_dim * (not shared)))

    while shared_bytes() > budget and block_n > _MIN_TILE:
        block_n //= 2
    while shared_bytes() > budget and (block_m, buffers) != (_MIN_TILE, 1):
        block_m, buffers = (block_m // 2, buffers) if block_m > _MIN_TILE else (block_m, 1)
    # Page numbers are loaded ahead of the keys, which takes a second stage for each buffer. Hopper's tall tiles get
    # one buffer beyond those.
    stages = 2 * (buffers - (gpu.capability >= 90 and block_m >= 64)) + 1
    return _Config(
        block_m=block_m,
        block_n=block_n,
        warps=8 if wide or block_m * v_dim > 4 * _ACCUMULATORS_PER_WARP else 4,
        stages=stages,
    )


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
    num_sequences, pages = sequences.page_table.shape
    if not tokens:
        return
    floats = {x.dtype for x in (q, q_tail, k_cache, k_tail, v_cache) if isinstance(x, torch.Tensor)}
    operand = q.dtype if len(floats) == 1 else torch.float32
    gqa_ratio = heads // kv_heads
    shared = v_cache is k_cache
    keys = pages_of(k_cache, _MIN_TILE)
    values = pages_of(v_cache, _MIN_TILE)
    tail = None if k_tail is None else pages_of(k_tail, _MIN_TILE)
    gpu = hardware(q.device)
    qk_dim = keys.BLOCK_D.value + (tail.BLOCK_D.value if tail else 0)
    config = _choose_config(gpu, -(-tokens * gqa_ratio // num_sequences), qk_dim, values.BLOCK_D.value, shared, operand)

    tiles = max_tiles(tokens * gqa_ratio, num_sequences, config.block_m)
    busy = max(-(-tokens * gqa_ratio // config.block_m), min(num_sequences, tokens)) * kv_heads
    wanted = gpu.num_sms * (4 if config.block_m <= 32 else 1) // busy
    splits = max(min(wanted, pages * page_size // _KEYS_PER_SPLIT, _MAX_SPLITS), 1)
    split_out = out
    split_lse = lse
    if splits > 1:
        split_out, split_lse = (q.new_empty((splits, *s), dtype=torch.float32) for s in (out.shape, out.shape[:2]))

    batch = Batch(
        sequences=num_sequences,
        page_table=view(sequences.page_table),
        query_starts=view(sequences.query_starts),
        kv_lengths=view(sequences.kv_lengths),
        kv_starts=view(sequences.kv_starts),
        keys_after=view(sequences.later),
        keys_before=view(sequences.earlier),
    )
    scores = Scores(
        scale=scoring.scale,
        softcap=scoring.softcap,
        slopes=view(scoring.slopes),
        bias=view(scoring.bias),
        sinks=view(scoring.sinks),
        window_left=scoring.before,
        window_right=scoring.after,
        chunk=scoring.chunk,
    )
    tile = Tile(
        BLOCK_M=tl.constexpr(config.block_m),
        BLOCK_N=tl.constexpr(config.block_n),
        GQA_RATIO=tl.constexpr(gqa_ratio),
        OPERAND=tl.constexpr(TYPES[operand]),
    )
    launch(
        attend,
        (tiles, kv_heads, splits),
        view(q),
        keys,
        view(q_tail),
        tail,
        None if shared else values,
        batch,
        scores,
        view(split_out, 4),
        view(split_lse, 3),
        tile,
        warps=config.warps,
        stages=config.stages,
    )
    if splits > 1 and split_lse is not None:
        merge_splits(split_out, split_lse, out, lse)
