"""Reads a checkpoint's tensors into packed weights."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .. import ops
from ..checkpoints import Tensors
from ..formats import QUANTIZATIONS, CodedMatrix, PackedExperts, PackedWeight, Stored
from ..formats.intake import PLAIN, Intake, intake_of
from ..progress import Report
from .linear import ExpertLinear, Linear, Projection, SplitLinear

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
    return matrix.format if isinstance(matrix, CodedMatrix) else matrix.dtype, intake_of(matrix)


def _stacked(matrices: Sequence[Stored]) -> Stored:
    """Of one kind."""
    if len(matrices) == 1:
        return matrices[0]
    if not isinstance(first := matrices[0], CodedMatrix):
        return torch.cat(matrices)  # type: ignore[arg-type]
    fields = [name for name in ("codes", "scales", "minimums") if getattr(first, name) is not None]
    joined: dict[str, Any] = {name: torch.cat([getattr(matrix, name) for matrix in matrices]) for name in fields}
    return replace(first, **joined)


class Loader:
    """Packs a checkpoint's tensors one at a time, so that no second copy of the model is ever in memory."""

    def __init__(self, tensors: Tensors, quant: str | None, report: Report, shard: Shard | None = None) -> None:
        self.tensors, self.quant, self.shard = tensors, quant, shard or Shard()
        self.weight_bytes = 0
        self.streamed_bytes = 0  # of the weights that a step reads for one token
        self._report, self._warned = report, False

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self.tensors.read(name, (size,)).to(torch.float32, copy=True)

    def count(self, weight_bytes: int, streamed: float = 1) -> None:
        self.weight_bytes += weight_bytes
        self.streamed_bytes += int(weight_bytes * streamed)

    def _packed(self, name: str, matrix: Stored, quant: str | None, streamed: float) -> PackedWeight:
        self._report(name)
        if isinstance(matrix, CodedMatrix) and quant and matrix.format != QUANTIZATIONS[quant] and not self._warned:
            warnings.warn(f"quant applies only to floats; {name} and others stay as they are stored", stacklevel=1)
            self._warned = True
        try:
            packed = matrix.packed() if isinstance(matrix, CodedMatrix) else ops.pack_weight(matrix, quant)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        self.count(packed.nbytes, streamed)
        return packed

    def pack(self, name: str, matrix: Stored, quant: str | None, streamed: float = 1) -> PackedWeight:
        """`streamed` is the share of it that one token reads."""
        if intake_of(matrix) is not PLAIN:
            raise ValueError(f"{name} is stored for reordered or scaled inputs, which only a projection can take")
        return self._packed(name, matrix, quant, streamed)

    def linear(self, names: Sequence[str], matrix: Stored, quant: str | None, bias: torch.Tensor | None) -> Linear:
        """`matrix` holds rows of the projections `names`."""
        return Linear(self._packed(names[0], matrix, quant, 1), bias, intake_of(matrix))

    def expert_linear(self, names: Sequence[str], matrices: Iterable[Stored], streamed: float) -> ExpertLinear:
        """A name and a matrix for each expert."""
        experts, intakes = None, []
        for index, (name, matrix) in enumerate(zip(names, matrices, strict=True)):
            packed = self._packed(name, matrix, self.quant, streamed)
            experts = experts or PackedExperts.zeros(packed.format, (len(names), *packed.shape))
            intakes.append(intake_of(matrix))
            if (packed.format, intakes[-1].steps) != (experts.stacked.format, intakes[0].steps):
                raise ValueError(f"{name} is not stored in the same format as {names[0]}")
            experts.set_expert(index, packed)
        if experts is None:
            raise ValueError(f"shard {self.shard.rank} of {self.shard.ranks} would hold no expert")
        return ExpertLinear(experts, Intake.stack(intakes))

    def project_from(self, in_features: int, parts: Sequence[Part], bias: bool) -> Projection:
        """One projection that computes the rows of all `parts`, in order."""
        read = [(p, self.tensors.matrix(f"{p.name}.weight", (p.out_features, in_features))[p.rows, ALL]) for p in parts]
        linears = []
        for _, run in itertools.groupby(read, lambda pair: _kind(pair[1])):
            alike, matrices = zip(*run, strict=True)
            biases = torch.cat([self.vector(f"{p.name}.bias", p.out_features)[p.rows] for p in alike]) if bias else None
            linears.append(self.linear([p.name for p in alike], _stacked(matrices), self.quant, biases))
        return linears[0] if len(linears) == 1 else SplitLinear(linears)

    def project(self, name: str, shape: tuple[int, int], bias: bool = False, rows: slice = ALL) -> Linear:
        """A projection of which this shard holds some outputs."""
        shift = self.vector(f"{name}.bias", shape[0])[rows] if bias else None
        return self.linear([name], self.tensors.matrix(f"{name}.weight", shape)[rows, ALL], self.quant, shift)

    def project_back(self, name: str, shape: tuple[int, int], columns: slice, bias: bool) -> Linear:
        """A projection of which this shard holds some inputs. Only the first shard adds the bias."""
        shift = self.vector(f"{name}.bias", shape[0]) if bias and self.shard.rank == 0 else None
        return self.linear([name], self.tensors.matrix(f"{name}.weight", shape)[ALL, columns], self.quant, shift)
