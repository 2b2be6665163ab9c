"""Self-attention with grouped heads, rotary positions and a paged cache."""

from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch, KVCacheSpec, KVPages, Visibility
from .linear import Rows
from .loader import Loader, Part
from .norm import NormSpec
from .paged import QKRope, attend
from .rotary import QueryScales, Rotary


@dataclass(frozen=True)
class AttentionSpec:
    hidden_size: int
    heads: int
    kv: KVCacheSpec
    rotary: Rotary | None
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = None  # this and the next two as in `ops.paged_attention`
    window: int | None = None
    chunk: int | None = None
    head_norm: NormSpec | None = None  # q_norm and k_norm, before the rotation
    late_norm: ops.Norm | None = None  # of the queries and keys, after it
    query_scales: QueryScales | None = None
    gated: bool = False  # q_proj gives each head a second half, whose sigmoid multiplies the head's output
    out_scale: float = 1.0

    @property
    def divisible(self) -> tuple[int, str]:
        return self.heads, "attention heads"

    def load(self, loader: Loader, block: str) -> "Attention":
        return Attention(loader, f"{block}.self_attn", self)


class Attention:
    def __init__(self, loader: Loader, prefix: str, spec: AttentionSpec) -> None:
        kv = spec.kv
        intermediate_size = spec.heads * spec.kv.head_dim
        heads, kv_heads = loader.shard.of_heads(spec.heads, kv.num_kv_heads)
        q_rows, kv_rows = (slice(own.start * kv.head_dim, own.stop * kv.head_dim) for own in (heads, kv_heads))
        queries = [Part(f"{prefix}.q_proj", intermediate_size, q_rows)]
        if spec.gated:
            halves = torch.arange(2 * intermediate_size).view(-1, 2, kv.head_dim).unbind(1)
            queries = [Part(f"{prefix}.q_proj", 2 * intermediate_size, half.flatten()[q_rows]) for half in halves]
        others = [Part(f"{prefix}.{name}_proj", kv.num_kv_heads * kv.head_dim, kv_rows) for name in "kv"]
        self.qkv = loader.merged_column_parallel(spec.hidden_size, queries + others, spec.qkv_bias)
        self.out = loader.row_parallel(f"{prefix}.o_proj", (spec.hidden_size, intermediate_size), q_rows, spec.out_bias)
        self.cache_spec, self.group = (
            KVCacheSpec(len(kv_heads), kv.head_dim, visibility=Visibility(spec.window, spec.chunk)),
            self.qkv.group,
        )
        self._head_counts = [len(heads)] * len(queries) + [len(kv_heads)] * 2
        self._spec = spec
        self._turning = _turning(loader, prefix, spec)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        spec = self._spec
        q, *gate, k, v = (
            self.qkv(x).view(x.shape[0], -1, self.cache_spec.head_dim).split_with_sizes(self._head_counts, 1)
        )
        if spec.query_scales:
            spec.query_scales.apply(q.flatten(1), batch.positions)
        scoring = {"scale": spec.scale, "window": spec.window, "chunk": spec.chunk}
        mixed = attend(q, k, v, batch, cache, self._turning, **scoring).flatten(1)
        if gate:
            ops.activate(gate[0].flatten(1), "sigmoid", times=mixed, out=mixed)
        return self.out(mixed, residual=residual, scale=spec.out_scale)


def _turning(loader: Loader, prefix: str, spec: AttentionSpec) -> QKRope | None:
    if (rotary := spec.rotary) is None:
        return None
    if spec.head_norm is None:
        return QKRope(rotary, spec.late_norm, spec.late_norm, spec.late_norm is not None)
    q, k = (spec.head_norm.load(loader, f"{prefix}.{name}_norm", spec.kv.head_dim) for name in "qk")
    return QKRope(rotary, ops.Norm(q.weight, eps=q.eps), ops.Norm(k.weight, eps=k.eps))
