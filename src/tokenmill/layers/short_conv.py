"""The gated short convolution of LFM2, which stands in the place of attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch, RecurrentCacheSpec, StateSlots
from .linear import Rows
from .loader import Loader, Part
from .recurrent import RecurrentMixer, RecurrentSpec, carrying


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec(RecurrentSpec):
    hidden_size: int
    conv_kernel_size: int
    bias: bool  # of the convolution and of both projections

    @property
    def divisible(self) -> tuple[int, str]:
        return self.hidden_size, "channels in its convolutions"

    def load(self, loader: Loader, block: str) -> "ShortConv":
        return ShortConv(loader, f"{block}.conv", self)


class ShortConv(RecurrentMixer):
    """Computes out(C * conv(B * x)), where one projection gives B, C and x. It holds this rank's channels."""

    def __init__(self, loader: Loader, prefix: str, spec: ShortConvSpec) -> None:
        size = spec.hidden_size
        channels = loader.shard.of_channels(size)
        self.conv_weight = loader.floats(f"{prefix}.conv.weight", (size, 1, spec.conv_kernel_size))[channels, 0]
        self.conv_bias = loader.vector(f"{prefix}.conv.bias", size)[channels] if spec.bias else None
        rows = torch.arange(3 * size).view(3, size)[:, channels].flatten()
        self.in_proj = loader.merged_column_parallel(size, [Part(f"{prefix}.in_proj", 3 * size, rows)], spec.bias)
        self.out = loader.row_parallel(f"{prefix}.out_proj", (size, size), channels, spec.bias)
        self.input_format = self.in_proj.input_format
        width = len(self.conv_weight)
        self.cache_spec = RecurrentCacheSpec(conv_shape=(spec.conv_kernel_size - 1, width), journal_widths=(width,))

    def __call__(self, x: Rows, batch: ForwardBatch, cache: StateSlots, residual: torch.Tensor | None) -> torch.Tensor:
        b, c, values = self.in_proj(x).chunk(3, 1)
        y = self.advance([ops.mul(b, values)], batch, cache)
        return self.out(ops.mul(y, c, out=y), residual=residual)

    def recur(self, inputs: Sequence[torch.Tensor], batch: ForwardBatch, cache: StateSlots) -> torch.Tensor:
        [y] = inputs
        return ops.causal_conv(y, self.conv_weight, bias=self.conv_bias, out=y, **carrying(cache.conv_state, batch))
