"""Attention temperature tuning, as in Llama 4 and Ministral 3: queries grow with their position."""

from dataclasses import dataclass

import torch

from ..cache import ForwardBatch, KVPages
from .attention import Attention, AttentionSpec
from .linear import Rows
from .loader import Loader
from .rotary import QueryScales


@dataclass(frozen=True, kw_only=True)
class ScaledQueryAttentionSpec(AttentionSpec):
    query_scales: QueryScales | None

    def load(self, loader: Loader, block: str) -> Attention:
        if self.query_scales is None:
            return super().load(loader, block)
        return ScaledQueryAttention(loader, block, self, self.query_scales)


class ScaledQueryAttention(Attention):
    """Scales the queries before RoPE, which is linear. A norm of the queries would undo that."""

    def __init__(self, loader: Loader, block: str, spec: AttentionSpec, query_scales: QueryScales) -> None:
        super().__init__(loader, block, spec)
        self._query_scales = query_scales

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, k, v = self.project(x)
        self._query_scales.apply(q.flatten(1), batch.positions)
        return self.out(self.attend(q, k, v, batch, cache), residual=residual)
