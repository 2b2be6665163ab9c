"""Projections, and reading them from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import ops
from ..checkpoints import Tensors
from ..progress import Report

_ALL = slice(None)


class Shard(NamedTuple):
    """Which part of a layer's heads or channels this process holds. The outputs of all parts sum to the layer's."""

    rank: int = 0
    ranks: int = 1

    def of(self, units: int, unit_size: int = 1) -> slice:
        return slice(units * self.rank // self.ranks * unit_size, units * (self.rank + 1) // self.ranks * unit_size)


@dataclass(frozen=True)
class Linear:
    weight: ops.PackedWeight
    bias: torch.Tensor | None = None

    def __call__(self, x: torch.Tensor | ops.QuantizedRows, **options: Any) -> torch.Tensor:
        return ops.linear(x, self.weight, self.bias, **options)


class Part(NamedTuple):
    """Some rows of a stored projection."""

    name: str
    out_features: int
    rows: slice = _ALL


class Loader:
    """Packs a checkpoint's tensors one at a time, so that no second copy of the model is ever in memory."""

    def __init__(self, tensors: Tensors, quant: str | None, report: Report, shard: Shard | None = None) -> None:
        self.tensors, self.quant, self.shard = tensors, quant, shard or Shard()
        self.weight_bytes = 0
        self.streamed_bytes = 0  # of the weights that every step reads whole
        self._report = report

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self.tensors.read(name, (size,)).to(torch.float32, copy=True)

    def pack(self, name: str, matrix: torch.Tensor, quant: str | None, streamed: bool = True) -> ops.PackedWeight:
        self._report(name)
        try:
            packed = ops.pack_weight(matrix, quant)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self.weight_bytes += packed.nbytes
        self.streamed_bytes += packed.nbytes * streamed
        return packed

    def project_from(self, in_features: int, parts: Sequence[Part], bias: bool) -> Linear:
        """One projection that computes the rows of all `parts`, in order."""
        matrices = [self.tensors.read(f"{p.name}.weight", (p.out_features, in_features))[p.rows] for p in parts]
        weight = self.pack(parts[0].name, torch.cat(matrices) if len(parts) > 1 else matrices[0], self.quant)
        return Linear(
            weight, torch.cat([self.vector(f"{p.name}.bias", p.out_features)[p.rows] for p in parts]) if bias else None
        )

    def project_back(self, name: str, shape: tuple[int, int], columns: slice, bias: bool) -> Linear:
        """A projection of which this shard holds some inputs. Only the first shard adds the bias."""
        weight = self.pack(name, self.tensors.read(f"{name}.weight", shape)[:, columns], self.quant)
        return Linear(weight, self.vector(f"{name}.bias", shape[0]) if bias and self.shard.rank == 0 else None)
