"""Multi-head latent attention. The cache holds only latents, so their expansion moves to the queries and outputs."""

from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages, LatentCacheSpec
from ..ops._dispatch import allocator, steps
from .linear import Rows
from .loader import Loader
from .norm import NormSpec
from .paged import write
from .rotary import Rotary

_NORM = NormSpec(1e-6)  # whatever the model's other norms use


@dataclass(frozen=True)
class LatentSpec:
    hidden_size: int
    heads: int
    kv: LatentCacheSpec
    query_rank: int | None
    plain_size: int  # the channels of a query that are not rotated
    value_size: int
    rotary: Rotary
    scale: float
    bias: bool

    @property
    def divisible(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def load(self, loader: Loader, block: str) -> "LatentAttention":
        return LatentAttention(loader, f"{block}.self_attn", self)


def _swapped(x: torch.Tensor) -> torch.Tensor:
    """x.transpose(0, 1).contiguous(), as a step that can be recorded."""
    turned = x.transpose(0, 1)
    result = allocator(x.device)(turned.shape, x.dtype)
    return ops.set(result, turned, result.stride()[:-1], in_place=True)


class LatentAttention:
    def __init__(self, loader: Loader, prefix: str, spec: LatentSpec) -> None:
        self._spec = spec
        self.cache_spec = spec.kv
        heads = spec.heads
        hidden_size = spec.hidden_size
        rank = spec.query_rank
        latent = spec.kv.kv_lora_rank
        size = spec.plain_size + spec.kv.rope_dim
        own = loader.shard.of(heads)
        queries = heads * size
        q_rows = loader.shard.of(heads, size)
        self._heads = own.stop - own.start  # every rank makes and keeps the latents, which all heads share
        if rank is None:
            self.q = loader.project(f"{prefix}.q_proj", (queries, hidden_size), rows=q_rows)
            self.q_norm = None
        else:
            self.q = loader.project(f"{prefix}.q_a_proj", (rank, hidden_size), spec.bias)
            self.q_norm = _NORM.load(loader, f"{prefix}.q_a_layernorm", rank)
            self.q_up = loader.project(f"{prefix}.q_b_proj", (queries, rank), rows=q_rows)
        self.kv = loader.project(f"{prefix}.kv_a_proj_with_mqa", (latent + spec.kv.rope_dim, hidden_size), spec.bias)
        self.kv_norm = _NORM.load(loader, f"{prefix}.kv_a_layernorm", latent)
        self.group = self.q.group if self.q.group == self.kv.group else None

        # Half of this matrix is used transposed, which no stored quantisation survives. It is small, and stays floats.
        name = f"{prefix}.kv_b_proj.weight"
        sizes = [spec.plain_size, spec.value_size]
        keys, values = (
            loader.tensors.read(name, (heads * sum(sizes), latent))
            .view(heads, -1, latent)[own]
            .split_with_sizes(sizes, 1)
        )
        self.absorb = loader.stack(keys.mT)
        self.expand = loader.stack(values)
        columns = loader.shard.of(heads, spec.value_size)
        self.out = loader.row_parallel(f"{prefix}.o_proj", (hidden_size, heads * spec.value_size), columns, spec.bias)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        spec = self._spec
        tokens = x.shape[0]
        q = self.q(x) if self.q_norm is None else self.q_up(self.q_norm.feed(self.q(x), self.q_up.group))
        q, q_rope = q.view(tokens, self._heads, -1).split_with_sizes([spec.plain_size, spec.kv.rope_dim], 2)
        latent, k_rope = self.kv(x)[:, None].split_with_sizes([spec.kv.kv_lora_rank, spec.kv.rope_dim], 2)
        for part in (q_rope, k_rope):
            ops.rope(part, spec.rotary.cos, spec.rotary.sin, batch.positions, interleaved=spec.rotary.interleaved)
        write(self.kv_norm(latent[:, 0])[:, None], k_rope, batch, cache)

        # Each head has its own two matrices, so rows go head by head as they would go expert by expert.
        offsets = steps(self._heads + 1, tokens, q.device)
        by_head = (self._heads, tokens, -1)
        absorbed = ops.grouped_linear(_swapped(q).flatten(0, 1), self.absorb, offsets).view(by_head)
        mixed = allocator(q.device)(absorbed.shape, absorbed.dtype)
        self._attend(absorbed.transpose(0, 1), q_rope, batch, cache, mixed.transpose(0, 1))
        values = ops.grouped_linear(mixed.flatten(0, 1), self.expand, offsets).view(by_head)
        return self.out(_swapped(values).flatten(1), residual=residual)

    def _attend(
        self, q: torch.Tensor, q_rope: torch.Tensor, batch: ForwardBatch, cache: KVPages, out: torch.Tensor
    ) -> None:
        starts = batch.query_starts
        scale = self._spec.scale
        if cache.recent is None:
            ops.mla_attention(
                q,
                q_rope,
                cache.k,
                cache.v,
                batch.page_tables[cache.group],
                starts,
                batch.kv_lengths,
                scale=scale,
                out=out,
            )
            return
        lse, recent_lse = (allocator(q.device)(q.shape[:2], torch.float32) for _ in range(2))
        older = cache.k, cache.v, batch.page_tables[cache.group], starts, batch.older_lengths
        newer = cache.recent.k, cache.recent.v, batch.recent_table, starts, batch.recent_lengths
        ops.mla_attention(q, q_rope, *older, scale=scale, causal=False, out=out, lse_out=lse)
        recent = ops.mla_attention(q, q_rope, *newer, scale=scale, lse_out=recent_lse)
        ops.merge_attention(out, lse, recent, recent_lse, out=out, lse_out=lse)
