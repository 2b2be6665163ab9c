"""Normalisation."""

from dataclasses import dataclass
from typing import cast

import torch

from .. import ops
from .linear import Feed, Rows, norm_options
from .loader import Loader


@dataclass(frozen=True)
class RMSNorm:
    weight: torch.Tensor
    eps: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, self.feed(x, None))

    def feed(self, x: torch.Tensor, group: Feed) -> Rows:
        """Also quantises or narrows, for a layer that takes its input in this `group`."""
        return cast(Rows, ops.rms_norm(x, self.weight, eps=self.eps, **norm_options(group, x)))


@dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0  # added to the stored weights

    def load(self, loader: Loader, name: str, size: int) -> RMSNorm:
        return RMSNorm(loader.vector(f"{name}.weight", size) + self.offset, self.eps)
