"""Projections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from .. import ops
from ..formats.activations import Group
from ..formats.memory import fresh

Rows: TypeAlias = torch.Tensor | ops.QuantizedRows


@dataclass(frozen=True)
class Linear:
    weight: ops.PackedWeight
    bias: torch.Tensor | None = None

    @property
    def group(self) -> Group | None:
        """How its input may come quantised already. None if it must be floats."""
        return self.weight.group

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        return ops.linear(x, self.weight, self.bias, **options)


@dataclass(frozen=True)
class SplitLinear:
    """Projections of one input that would be one, if their formats did not differ."""

    parts: Sequence[Linear]

    @property
    def group(self) -> Group | None:
        return self.parts[0].group if len({part.group for part in self.parts}) == 1 else None

    def __call__(self, x: Rows) -> torch.Tensor:
        widths = [part.weight.shape[0] for part in self.parts]
        out = fresh((x.shape[0], sum(widths)), torch.float32)
        for part, columns in zip(self.parts, out.split_with_sizes(widths, 1), strict=True):
            part(x, out=columns)
        return out


Projection: TypeAlias = Linear | SplitLinear
