"""Attention with an output gate: a sigmoid of the layer's input multiplies each channel that the heads give."""

from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch, KVPages
from .attention import Attention, AttentionSpec
from .linear import Rows
from .loader import Loader, Part


@dataclass(frozen=True, kw_only=True)
class GatedAttentionSpec(AttentionSpec):
    gate: str | None = None  # the gate's own projection; without one, it is the second half of each head in `q_proj`

    def load(self, loader: Loader, block: str) -> "GatedAttention":
        return GatedAttention(loader, block, self)


class GatedAttention(Attention):
    spec: GatedAttentionSpec

    def query_parts(self, name: str, rows: slice) -> list[Part]:
        head_dim = self.spec.kv.head_dim
        width = self.spec.num_heads * head_dim
        if self.spec.gate:
            return [Part(name, width, rows), Part(name.removesuffix("q_proj") + self.spec.gate, width, rows)]
        halves = torch.arange(2 * width).view(-1, 2, head_dim).unbind(1)
        return [Part(name, 2 * width, half.flatten()[rows]) for half in halves]

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, gate, k, v = self.project(x)
        attended = self.attend(q, k, v, batch, cache)
        ops.activate(gate.flatten(1), "sigmoid", times=attended, out=attended)
        return self.out(attended, residual=residual)
