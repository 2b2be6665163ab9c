"""Chooses attention's tile from shapes alone, and launches the schedule, the attention and the merge of its splits."""

from typing import NamedTuple

import torch
import triton.language as tl

from ....formats import Cache, Scoring, Sequences
from ..codec import pages_of
from ..runtime import Hardware, hardware, launch, next_power_of_two, plans_to_run, strided, varying, view
from ..tensor_cores import TILE_HEIGHTS, TYPES
from .kernel import Batch, Results, Scores, Tile, attend
from .merge import merge_splits
from .schedule import schedule_of

_MIN_TILE = 16  # side of a tensor-core tile
_MAX_COMMON_HEAD_DIM = 256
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
    batch = Batch(
        sequences=varying(num_sequences),
        page_table=strided(sequences.page_table),
        query_starts=strided(sequences.query_starts),
        kv_lengths=strided(sequences.kv_lengths),
        kv_starts=strided(sequences.kv_starts),
        keys_after=strided(sequences.later),
        keys_before=strided(sequences.earlier),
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
    operands = view(q), keys, view(q_tail), tail, None if shared else values

    def plan(rows: int) -> _Config:
        return _choose_config(gpu, rows, qk_dim, values.BLOCK_D.value, shared, operand)

    for config in plans_to_run(
        plan(-(-tokens * gqa_ratio // num_sequences)), map(plan, TILE_HEIGHTS if tokens > 1 else ())
    ):
        shares = -(-gpu.num_sms * (4 if config.block_m <= 32 else 1) // kv_heads)
        schedule, bounds = schedule_of(
            sequences, scoring, tokens * gqa_ratio, gqa_ratio, config.block_m, shares, longest=pages * page_size
        )
        partial_out = q.new_empty((max(bounds.partial_rows, 1), kv_heads, out.shape[2]), dtype=torch.float32)
        results = Results(
            out=view(out),
            lse=strided(lse),
            partial_out=strided(partial_out),
            partial_lse=strided(partial_out.new_empty(partial_out.shape[:2])),
        )
        tile = Tile(
            BLOCK_M=tl.constexpr(config.block_m),
            BLOCK_N=tl.constexpr(config.block_n),
            GQA_RATIO=tl.constexpr(gqa_ratio),
            OPERAND=tl.constexpr(TYPES[operand]),
        )
        grid = bounds.programs, kv_heads
        launch(
            attend, grid, *operands, batch, scores, schedule, results, tile, warps=config.warps, stages=config.stages
        )
        merge_splits(batch, schedule, results, bounds.merged_rows)
