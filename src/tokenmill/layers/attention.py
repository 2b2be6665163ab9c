"""Grouped-query self-attention (GQA) with RoPE, over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, KVCacheSpec, KVPages, Visibility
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
    qkv: str | None = None  # if one matrix has all queries, then all keys and then all values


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
    alibi_bias_max: float | None = None  # with ALiBi: the last head's slope is 2 to the minus this
    whole_spans: bool = False  # whether the slots of an image attend to each other both ways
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
        parts = self.parts(prefix, q_rows, kv_rows)
        self.qkv = loader.merged_column_parallel(spec.hidden_size, parts, spec.qkv_bias)
        out_shape = (spec.hidden_size, spec.num_heads * head_dim)
        self.out = loader.row_parallel(f"{prefix}.{spec.names.out}", out_shape, q_rows, spec.out_bias)
        self.qk_rope = self.load_qk_rope(loader, prefix)
        self.heads = heads  # this rank's
        self.kv_heads = kv_heads
        self.scoring: dict[str, Any] = {"scale": spec.scale, "window": spec.window, "chunk": spec.chunk}
        self.scoring["whole_spans"] = spec.whole_spans
        if spec.alibi_bias_max is not None:
            self.scoring["alibi_slopes"] = ops.alibi_slopes(
                spec.num_heads, first=heads.start, count=len(heads), max_bias=spec.alibi_bias_max, device=loader.device
            )
        self.input_format = self.qkv.input_format
        visibility = Visibility(window=spec.window, chunk=spec.chunk)
        scales = loader.tensors.cache_scales(prefix, spec.kv.num_kv_heads) if loader.fp8_cache else None
        own_scales = None if scales is None else scales[:, kv_heads.start : kv_heads.stop]
        self.cache_spec: CacheSpec = KVCacheSpec(len(kv_heads), head_dim, own_scales, visibility=visibility)
        self._head_counts = [len(torch.arange(part.out_features)[part.rows]) // head_dim for part in parts]

    def parts(self, prefix: str, q_rows: slice, kv_rows: slice) -> list[Part]:
        """Returns what to read for the queries, keys and values of this rank, whose channels are these rows."""
        kv_width = self.spec.kv.num_kv_heads * self.spec.kv.head_dim
        if merged := self.spec.names.qkv:
            keys = self.spec.num_heads * self.spec.kv.head_dim
            starts = (0, q_rows), (keys, kv_rows), (keys + kv_width, kv_rows)
            total = keys + 2 * kv_width
            return [Part(f"{prefix}.{merged}", total, slice(at + rows.start, at + rows.stop)) for at, rows in starts]
        others = [Part(f"{prefix}.{name}_proj", kv_width, kv_rows) for name in "kv"]
        return self.query_parts(f"{prefix}.q_proj", q_rows) + others

    def query_parts(self, name: str, rows: slice) -> list[Part]:
        """Returns what to read of the query projection `name`, for the heads whose channels are `rows`."""
        return [Part(name, self.spec.num_heads * self.spec.kv.head_dim, rows)]

    def load_qk_rope(self, loader: Loader, prefix: str) -> QKRope:
        names = self.spec.names
        q_norm = self.load_head_norm(loader, f"{prefix}.{names.q_norm}")
        k_norm = self.load_head_norm(loader, f"{prefix}.{names.k_norm}")
        return QKRope(rotary=self.spec.rotary, q_norm=q_norm, k_norm=k_norm)

    def load_head_norm(self, loader: Loader, name: str) -> ops.Norm | None:
        if self.spec.qk_norm is None:
            return None
        norm = self.spec.qk_norm.load(loader, name, self.spec.kv.head_dim)
        return ops.Norm(norm.weight, eps=norm.eps)

    def project(self, x: Rows) -> Sequence[torch.Tensor]:
        """Returns each of the `parts`, as views [tokens, heads, head_dim]."""
        return self.split(self.qkv(x))

    def split(self, qkv: torch.Tensor) -> Sequence[torch.Tensor]:
        return qkv.view(len(qkv), -1, self.spec.kv.head_dim).split_with_sizes(self._head_counts, 1)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch, cache: KVPages
    ) -> torch.Tensor:
        """Applies RoPE, writes the cache and attends. Returns [tokens, heads * head_dim]; overwrites `q` and `k`."""
        return attend(q, k, v, batch, cache, self.qk_rope, **self.scoring).flatten(1)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, k, v = self.project(x)
        return self.out(self.attend(q, k, v, batch, cache), residual=residual, scale=self.spec.out_scale)
