"""Normalisation."""

from dataclasses import dataclass
from typing import cast

import torch

from .. import ops
from .linear import Projection


@dataclass(frozen=True)
class RMSNorm:
    weight: torch.Tensor
    eps: float

    def __call__(self, x: torch.Tensor, feeding: Projection) -> torch.Tensor | ops.QuantizedRows:
        """The result comes in the form that the projection it is `feeding` multiplies."""
        group = feeding.group
        return cast("torch.Tensor | ops.QuantizedRows", ops.rms_norm(x, self.weight, eps=self.eps, quantize=group))
