"""Reads a checkpoint's tensors into packed weights."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .. import ops
from ..checkpoints import Tensors
from ..formats import CodedMatrix, PackedExperts, PackedWeight, Stored
from ..progress import Report
from .linear import Linear, Projection, SplitLinear

ALL = slice(None)


class Shard(NamedTuple):
    """Which part of a layer's heads or channels this process holds. The outputs of all parts sum to the layer's."""

    rank: int = 0
    ranks: int = 1

    def of(self, units: int, unit_size: int = 1) -> slice:
        return slice(units * self.rank // self.ranks * unit_size, units * (self.rank + 1) // self.ranks * unit_size)


class Part(NamedTuple):
    """Some rows of a stored projection."""

    name: str
    out_features: int
    rows: slice | torch.Tensor = ALL


def _kind(matrix: Stored) -> object:
    return matrix.format if isinstance(matrix, CodedMatrix) else matrix.dtype


def _stacked(matrices: Sequence[Stored]) -> Stored:
    """Of one kind."""
    if len(matrices) == 1:
        return matrices[0]
    if not isinstance(matrices[0], CodedMatrix):
        return torch.cat(matrices)  # type: ignore[arg-type]
    fields = [[getattr(matrix, name) for matrix in matrices] for name in ("codes", "scales", "minimums")]
    return CodedMatrix(matrices[0].format, *(torch.cat(parts) for parts in fields if parts[0] is not None))


class Loader:
    """Packs a checkpoint's tensors one at a time, so that no second copy of the model is ever in memory."""

    def __init__(self, tensors: Tensors, quant: str | None, report: Report, shard: Shard | None = None) -> None:
        self.tensors, self.quant, self.shard = tensors, quant, shard or Shard()
        self.weight_bytes = 0
        self.streamed_bytes = 0  # of the weights that a step reads for one token
        self._report = report

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self.tensors.read(name, (size,)).to(torch.float32, copy=True)

    def pack(self, name: str, matrix: Stored, quant: str | None, streamed: float = 1) -> PackedWeight:
        """`streamed` is the share of it that one token reads."""
        self._report(name)
        try:
            packed = matrix.packed() if isinstance(matrix, CodedMatrix) else ops.pack_weight(matrix, quant)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self.count(packed.nbytes, streamed)
        return packed

    def count(self, weight_bytes: int, streamed: float = 1) -> None:
        self.weight_bytes += weight_bytes
        self.streamed_bytes += int(weight_bytes * streamed)

    def pack_experts(self, name: str, matrices: Iterable[Stored], count: int, streamed: float) -> PackedExperts:
        packed = (self.pack(name, matrix, self.quant, streamed) for matrix in matrices)
        first = next(packed)
        experts = PackedExperts.zeros(first.format, (count, *first.shape))
        for index, one in enumerate(itertools.chain([first], packed)):
            if one.format != first.format:
                raise ValueError(f"{name}: expert {index} is in {one.format}, but expert 0 is in {first.format}")
            experts.set_expert(index, one)
        return experts

    def project_from(self, in_features: int, parts: Sequence[Part], bias: bool) -> Projection:
        """One projection that computes the rows of all `parts`, in order."""
        read = [(p, self.tensors.matrix(f"{p.name}.weight", (p.out_features, in_features))[p.rows, ALL]) for p in parts]
        linears = []
        for _, run in itertools.groupby(read, lambda pair: _kind(pair[1])):
            alike, matrices = zip(*run, strict=True)
            biases = [self.vector(f"{p.name}.bias", p.out_features)[p.rows] for p in alike if bias]
            weight = self.pack(alike[0].name, _stacked(matrices), self.quant)
            linears.append(Linear(weight, torch.cat(biases) if bias else None))
        return linears[0] if len(linears) == 1 else SplitLinear(linears)

    def project(self, name: str, shape: tuple[int, int], bias: bool = False, rows: slice = ALL) -> Linear:
        """A projection of which this shard holds some outputs."""
        weight = self.pack(name, self.tensors.matrix(f"{name}.weight", shape)[rows, ALL], self.quant)
        return Linear(weight, self.vector(f"{name}.bias", shape[0])[rows] if bias else None)

    def project_back(self, name: str, shape: tuple[int, int], columns: slice, bias: bool) -> Linear:
        """A projection of which this shard holds some inputs. Only the first shard adds the bias."""
        weight = self.pack(name, self.tensors.matrix(f"{name}.weight", shape)[ALL, columns], self.quant)
        return Linear(weight, self.vector(f"{name}.bias", shape[0]) if bias and self.shard.rank == 0 else None)
