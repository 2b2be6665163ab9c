"""Grouped-query self-attention (GQA) with RoPE, over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import ForwardBatch, KVCacheSpec, KVPages, Visibility
from .linear import Rows
from .loader import Loader, Part
from .norm import NormSpec
from .paged import QKRope, attend
from .rotary import Rotary


class AttentionNames(NamedTuple):
    """What a checkpoint calls the attention within a layer, and those of its parts whose names vary."""

    module: str = "self_attn"
    out: str = "o_proj"
    q_norm: str = "q_norm"
    k_norm: str = "k_norm"


_USUAL_NAMES = AttentionNames()


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    hidden_size: int
    num_heads: int
    kv: KVCacheSpec
    rotary: Rotary | None
    qkv_bias: bool = False
    out_bias: bool = False
    scale: float | None = None  # this and the next two as in `ops.paged_attention`
    window: int | None = None
    chunk: int | None = None
    qk_norm: NormSpec | None = None  # of each head of the queries and keys, before RoPE
    out_scale: float = 1.0  # multiplies the result before the residual is added
    names: AttentionNames = _USUAL_NAMES

    @property
    def divisible(self) -> tuple[int, str]:
        return self.num_heads, "attention heads"

    def load(self, loader: Loader, block: str) -> "Attention":
        return Attention(loader, block, self)


class Attention:
    """Holds this rank's heads: a merged column parallel QKV projection, and a row parallel output projection.

    A family whose attention does more subclasses it, and writes its own `__call__` around `project` and `attend`.
    """

    def __init__(self, loader: Loader, block: str, spec: AttentionSpec) -> None:
        self.spec = spec
        prefix = f"{block}.{spec.names.module}"
        head_dim = spec.kv.head_dim
        heads, kv_heads = loader.shard.of_heads(spec.num_heads, spec.kv.num_kv_heads)
        q_rows = slice(heads.start * head_dim, heads.stop * head_dim)
        kv_rows = slice(kv_heads.start * head_dim, kv_heads.stop * head_dim)
        queries = self.query_parts(f"{prefix}.q_proj", q_rows)
        others = [Part(f"{prefix}.{name}_proj", spec.kv.num_kv_heads * head_dim, kv_rows) for name in "kv"]
        self.qkv = loader.merged_column_parallel(spec.hidden_size, queries + others, spec.qkv_bias)
        out_shape = (spec.hidden_size, spec.num_heads * head_dim)
        self.out = loader.row_parallel(f"{prefix}.{spec.names.out}", out_shape, q_rows, spec.out_bias)
        self.qk_rope = _qk_rope(loader, prefix, spec)
        self.heads = heads  # this rank's
        self.scoring: dict[str, Any] = {"scale": spec.scale, "window": spec.window, "chunk": spec.chunk}
        self.input_format = self.qkv.input_format
        visibility = Visibility(window=spec.window, chunk=spec.chunk)
        self.cache_spec = KVCacheSpec(num_kv_heads=len(kv_heads), head_dim=head_dim, visibility=visibility)
        self._head_counts = [len(heads)] * len(queries) + [len(kv_heads)] * 2

    def query_parts(self, name: str, rows: slice) -> list[Part]:
        """Returns what to read of the query projection `name`, for the heads whose channels are `rows`."""
        return [Part(name, self.spec.num_heads * self.spec.kv.head_dim, rows)]

    def project(self, x: Rows) -> Sequence[torch.Tensor]:
        """Returns each of the `query_parts`, the keys and the values, as views [tokens, heads, head_dim]."""
        return self.qkv(x).view(x.shape[0], -1, self.spec.kv.head_dim).split_with_sizes(self._head_counts, 1)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages
    ) -> torch.Tensor:
        """Applies RoPE, writes the cache and attends. Returns [tokens, heads * head_dim]; overwrites `q` and `k`."""
        return attend(q, k, v, batch, cache, self.qk_rope, **self.scoring).flatten(1)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, k, v = self.project(x)
        return self.out(self.attend(q, k, v, batch, cache), residual=residual, scale=self.spec.out_scale)


def _qk_rope(loader: Loader, prefix: str, spec: AttentionSpec) -> QKRope | None:
    if spec.rotary is None:
        return None
    if spec.qk_norm is None:
        return QKRope(rotary=spec.rotary)
    names = spec.names.q_norm, spec.names.k_norm
    q, k = (spec.qk_norm.load(loader, f"{prefix}.{name}", spec.kv.head_dim) for name in names)
    return QKRope(rotary=spec.rotary, q_norm=ops.Norm(q.weight, eps=q.eps), k_norm=ops.Norm(k.weight, eps=k.eps))
