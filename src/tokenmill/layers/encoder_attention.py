"""Self-attention without a mask or a cache, as in text encoders."""

import torch

from .. import ops
from .linear import Linear, Projection


class EncoderAttention:
    def __init__(self, qkv: Projection, out: Linear, num_heads: int) -> None:
        self.qkv = qkv
        self.out = out
        self.num_heads = num_heads

    def __call__(self, x: torch.Tensor, starts: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        """Each sequence that `starts` [sequences + 1] delimits in `x` [tokens, width] attends to all of itself."""
        q, k, v = self.qkv(x).view(len(x), 3, self.num_heads, -1).unbind(1)
        mixed = ops.attention(q, k, v, query_starts=starts, kv_starts=starts, causal=False)
        return self.out(mixed.flatten(1), residual=residual)
