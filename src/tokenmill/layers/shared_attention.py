"""Cross-layer KV sharing: attention with queries of its own, over the keys and values of an earlier layer."""

from dataclasses import dataclass

import torch

from ..cache import ForwardBatch, KVPages, SharedCacheSpec
from .attention import Attention, AttentionSpec
from .linear import Rows
from .loader import Loader, Part
from .paged import QKRope, attend_shared


@dataclass(frozen=True, kw_only=True)
class SharedAttentionSpec(AttentionSpec):
    """Its KV heads, window and RoPE must be those of the layer `source`."""

    source: int

    def load(self, loader: Loader, block: str) -> "SharedAttention":
        return SharedAttention(loader, block, self)


class SharedAttention(Attention):
    def __init__(self, loader: Loader, block: str, spec: SharedAttentionSpec) -> None:
        super().__init__(loader, block, spec)
        self.cache_spec = SharedCacheSpec(layer=spec.source)

    def parts(self, prefix: str, q_rows: slice, kv_rows: slice) -> list[Part]:
        return self.query_parts(f"{prefix}.q_proj", q_rows)

    def load_qk_rope(self, loader: Loader, prefix: str) -> QKRope:
        return QKRope(rotary=self.spec.rotary, q_norm=self.load_head_norm(loader, f"{prefix}.{self.spec.names.q_norm}"))

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        [q] = self.project(x)
        attended = attend_shared(q, batch, cache, self.qk_rope, **self.scoring)
        return self.out(attended.flatten(1), residual=residual, scale=self.spec.out_scale)
