"""RMSNorm, fused with the quantisation of the next layer's input, and LayerNorm."""

from dataclasses import dataclass
from typing import Any, cast

import torch

from .. import ops
from ..ops.internal import allocator
from .linear import InputFormat, Rows, Smoothed
from .loader import Loader


@dataclass(frozen=True)
class RMSNorm:
    weight: torch.Tensor
    eps: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Normalises `x` [..., width] into a new float32 tensor."""
        return cast(torch.Tensor, self.to_format(x, None))

    def to_format(self, x: torch.Tensor, input_format: InputFormat, mean_square: torch.Tensor | None = None) -> Rows:
        """Normalises `x` and, in the same launch, quantises or converts it to the next layer's `input_format`."""
        options = _options_for(input_format, x)
        return cast(Rows, ops.rms_norm(x, self.weight, eps=self.eps, mean_square=mean_square, **options))

    def added_to(self, residual: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Returns `residual` + norm(`x`) as a new float32 tensor."""
        normed = self(x)
        return ops.add(normed, residual, out=normed)


def _options_for(input_format: InputFormat, x: torch.Tensor) -> dict[str, Any]:
    if isinstance(input_format, Smoothed):
        return {"quantize": input_format.group, "smooth": input_format.transform.smooth}
    if input_format is None or isinstance(input_format, torch.dtype):
        dtype = input_format or torch.float32
        return {} if x.dtype == dtype else {"out": allocator(x.device)(x.shape, dtype)}
    return {"quantize": input_format}


@dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0  # added to the stored weights
    weighted: bool = True  # if not, nothing is stored, and the weights are ones

    def load(self, loader: Loader, name: str, width: int) -> RMSNorm:
        if not self.weighted:
            return RMSNorm(weight=torch.ones(width, dtype=torch.float32, device=loader.device), eps=self.eps)
        return RMSNorm(weight=loader.vector(f"{name}.weight", width) + self.offset, eps=self.eps)


@dataclass(frozen=True)
class LayerNorm(RMSNorm):
    """Subtracts each row's mean before the RMSNorm, and adds any `bias` after it."""

    bias: torch.Tensor | None = None

    @classmethod
    def load(cls, loader: Loader, name: str, width: int, eps: float) -> "LayerNorm":
        """The first BERT checkpoints call the two vectors gamma and beta."""
        keys = ("gamma", "beta") if f"{name}.gamma" in loader.tensors else ("weight", "bias")
        weight, bias = (loader.vector(f"{name}.{key}", width) for key in keys)
        return cls(weight=weight, bias=bias, eps=eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Normalises `x` [..., width] into a new tensor."""
        return cast(torch.Tensor, ops.layer_norm(x, self.weight, self.bias, eps=self.eps))

    def to_format(self, x: torch.Tensor, input_format: InputFormat, mean_square: torch.Tensor | None = None) -> Rows:
        assert mean_square is None
        return cast(Rows, ops.layer_norm(x, self.weight, self.bias, eps=self.eps, **_options_for(input_format, x)))
