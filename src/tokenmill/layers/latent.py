"""Multi-head latent attention (MLA) with weight absorption.

The cache holds only latents, so their up-projection is absorbed into the queries and the outputs.
"""

from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages, LatentCacheSpec
from ..ops.internal import allocator, steps
from .linear import Rows
from .loader import Loader
from .norm import NormSpec
from .paged import write
from .rotary import QueryScales, Rotary

_NORM = NormSpec(1e-6)  # whatever the model's other norms use


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    hidden_size: int
    num_heads: int
    kv: LatentCacheSpec
    q_lora_rank: int | None
    qk_nope_head_dim: int  # the channels of a query that are not rotated
    v_head_dim: int
    rotary: Rotary
    scale: float
    bias: bool
    query_scales: QueryScales | None = None

    @property
    def divisible(self) -> tuple[int, str]:
        return self.num_heads, "attention heads"

    def load(self, loader: Loader, block: str) -> "LatentAttention":
        return LatentAttention(loader, f"{block}.self_attn", self)


def _transposed(x: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous copy of `x` with its first two dimensions exchanged."""
    return ops.cast(x.transpose(0, 1))


class LatentAttention:
    def __init__(self, loader: Loader, prefix: str, spec: LatentSpec) -> None:
        self._spec = spec
        self.cache_spec = spec.kv
        num_heads = spec.num_heads
        hidden_size = spec.hidden_size
        q_lora_rank = spec.q_lora_rank
        kv_lora_rank = spec.kv.kv_lora_rank
        qk_head_dim = spec.qk_nope_head_dim + spec.kv.rope_dim
        own = loader.shard.of(num_heads)
        q_size = num_heads * qk_head_dim
        q_rows = loader.shard.of(num_heads, qk_head_dim)
        self._num_heads = own.stop - own.start  # every rank makes and keeps the latents, which all heads share
        if q_lora_rank is None:
            self.q = loader.column_parallel(f"{prefix}.q_proj", (q_size, hidden_size), rows=q_rows)
            self.q_norm = None
        else:
            self.q = loader.column_parallel(f"{prefix}.q_a_proj", (q_lora_rank, hidden_size), spec.bias)
            self.q_norm = _NORM.load(loader, f"{prefix}.q_a_layernorm", q_lora_rank)
            self.q_up = loader.column_parallel(f"{prefix}.q_b_proj", (q_size, q_lora_rank), rows=q_rows)
        self.kv = loader.column_parallel(
            f"{prefix}.kv_a_proj_with_mqa", (kv_lora_rank + spec.kv.rope_dim, hidden_size), spec.bias
        )
        self.kv_norm = _NORM.load(loader, f"{prefix}.kv_a_layernorm", kv_lora_rank)
        self.input_format = self.q.input_format if self.q.input_format == self.kv.input_format else None

        # Half of this matrix is used transposed, which no stored quantisation survives. It is small, and stays floats.
        name = f"{prefix}.kv_b_proj.weight"
        sizes = [spec.qk_nope_head_dim, spec.v_head_dim]
        keys, values = (
            loader.tensors.read(name, (num_heads * sum(sizes), kv_lora_rank))
            .view(num_heads, -1, kv_lora_rank)[own]
            .split_with_sizes(sizes, 1)
        )
        self.absorb = loader.stack(keys.mT)
        self.expand = loader.stack(values)
        columns = loader.shard.of(num_heads, spec.v_head_dim)
        self.out = loader.row_parallel(
            f"{prefix}.o_proj", (hidden_size, num_heads * spec.v_head_dim), columns, spec.bias
        )

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        spec = self._spec
        tokens = x.shape[0]
        q = self.q(x) if self.q_norm is None else self.q_up(self.q_norm.to_format(self.q(x), self.q_up.input_format))
        if spec.query_scales:
            spec.query_scales.apply(q, batch.positions)
        q, q_rope = q.view(tokens, self._num_heads, -1).split_with_sizes([spec.qk_nope_head_dim, spec.kv.rope_dim], 2)
        latent, k_rope = self.kv(x)[:, None].split_with_sizes([spec.kv.kv_lora_rank, spec.kv.rope_dim], 2)
        for part in (q_rope, k_rope):
            ops.rope(part, spec.rotary.cos, spec.rotary.sin, batch.positions, interleaved=spec.rotary.interleaved)
        write(self.kv_norm(latent[:, 0])[:, None], k_rope, batch, cache)

        # Each head has its own two matrices, so rows go head by head as they would go expert by expert.
        offsets = steps(self._num_heads + 1, tokens, q.device)
        by_head = (self._num_heads, tokens, -1)
        absorbed = ops.grouped_linear(_transposed(q).flatten(0, 1), self.absorb, offsets).view(by_head)
        mixed = allocator(q.device)(absorbed.shape, absorbed.dtype)
        self._attend(absorbed.transpose(0, 1), q_rope, batch, cache, mixed.transpose(0, 1))
        values = ops.grouped_linear(mixed.flatten(0, 1), self.expand, offsets).view(by_head)
        return self.out(_transposed(values).flatten(1), residual=residual)

    def _attend(
        self, q: torch.Tensor, q_rope: torch.Tensor, batch: ForwardBatch, cache: KVPages, out: torch.Tensor
    ) -> None:
        starts = batch.query_starts
        scale = self._spec.scale
        page_table = batch.page_tables[cache.group]
        if cache.recent is None:
            ops.mla_attention(q, q_rope, cache.k, cache.v, page_table, starts, batch.kv_lengths, scale=scale, out=out)
            return
        lse, recent_lse = (allocator(q.device)(q.shape[:2], torch.float32) for _ in range(2))
        older = cache.k, cache.v, page_table, starts, batch.older_lengths
        newer = cache.recent.k, cache.recent.v, batch.recent_table, starts, batch.recent_lengths
        ops.mla_attention(q, q_rope, *older, scale=scale, causal=False, out=out, lse_out=lse)
        recent = ops.mla_attention(q, q_rope, *newer, scale=scale, lse_out=recent_lse)
        ops.merge_attention(out, lse, recent, recent_lse, out=out, lse_out=lse)
