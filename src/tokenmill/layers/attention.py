"""Self-attention with grouped heads, rotary positions and a paged cache."""

import torch

from .. import ops
from ..cache import FullKV, KVPages
from ..formats import BatchPlan
from .loader import Loader, Part
from .rotary import Rotary


class Attention:
    def __init__(
        self, loader: Loader, prefix: str, width: int, heads: int, kv: FullKV, rotary: Rotary, bias: bool
    ) -> None:
        group, own = heads // kv.heads, loader.shard.of(kv.heads)
        q_rows, kv_rows = loader.shard.of(kv.heads, group * kv.size), loader.shard.of(kv.heads, kv.size)
        parts = [Part(f"{prefix}.q_proj", heads * kv.size, q_rows)]
        parts += [Part(f"{prefix}.{name}_proj", kv.heads * kv.size, kv_rows) for name in "kv"]
        self.qkv = loader.project_from(width, parts, bias)
        self.out = loader.project_back(f"{prefix}.o_proj", (width, heads * kv.size), q_rows, bias)
        self.state = FullKV(own.stop - own.start, kv.size)
        self._head_counts = [group * self.state.heads, self.state.heads, self.state.heads]
        self._rotary = rotary

    def __call__(
        self, x: torch.Tensor | ops.QuantizedRows, plan: BatchPlan, cache: KVPages, residual: torch.Tensor | None
    ) -> torch.Tensor:
        heads = self.qkv(x).view(x.shape[0], -1, self.state.size)
        q, k, v = heads.split_with_sizes(self._head_counts, 1)
        rotation = self._rotary.cos, self._rotary.sin, plan.positions
        if isinstance(cache.k, torch.Tensor):
            ops.rope_write_kv(q, k, v, *rotation, cache.k, cache.v, plan.slots)
        else:
            # Keys have a few huge channels. Turning them and the queries alike spreads those out, and changes no score.
            both, size = heads[:, : -self.state.heads], self.state.size
            turned = ops.rope(both, *rotation).flatten(1)
            ops.hadamard(turned, block=size & -size, out=turned)
            ops.write_kv(k, v, cache.k, cache.v, plan.slots)
        if cache.recent is None:
            mixed = ops.paged_attention(q, cache.k, cache.v, plan.page_table, plan.query_starts, plan.kv_lengths)
        else:
            recent, older = cache.recent[:2], (cache.k, cache.v, plan.page_table, plan.older_lengths)
            ops.write_kv(k, v, *recent, plan.recent_slots)
            mixed = ops.paged_attention(
                q, *recent, plan.recent_table, plan.query_starts, plan.recent_lengths, older=older
            )
        return self.out(mixed.flatten(1), residual=residual)
