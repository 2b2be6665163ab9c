"""Reads a checkpoint's tensors into packed weights."""

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from .. import ops
from ..checkpoints import Tensors
from ..checkpoints.file_matrix import FileMatrix, Source, in_memory, stacked_in_file
from ..formats import PANEL, QUANTIZATIONS, CodedMatrix, PackedExperts, PackedWeight, Stored, WeightFormat
from ..formats.input_transform import PLAIN, InputTransform, transform_of
from ..formats.weights import format_of
from ..ops.internal import searched
from ..parallel import WHOLE, ExpertParallelism, Shard
from ..progress import Report
from ..runtime.devices import backend_for, is_gpu
from ..runtime.memory import CPU
from .linear import ExpertLinear, Linear, MixedFormatLinear, Projection, RowParallelLinear, Stack, Weight
from .lora import Adapters, Expansion, LoRA
from .quant_mix import importance_in_layer, importance_of, is_k_quant, projection_quant

ALL = slice(None)
_ROTATED_INPUTS = 128


class Placement(NamedTuple):
    """Where a model's weights go, and which part of them this rank holds."""

    device: torch.device = CPU
    activation_dtype: torch.dtype | None = None  # the 16-bit type of matmuls' inputs and results; None for float32
    shard: Shard = WHOLE
    expert_parallelism: ExpertParallelism | None = None  # without one, each expert is cut as a dense layer is
    fp8_cache: bool = False


class Part(NamedTuple):
    """Some rows of a stored projection."""

    name: str
    out_features: int
    rows: slice | torch.Tensor = ALL


def _stored_format(matrix: Source) -> WeightFormat:
    return WeightFormat(matrix.dtype) if isinstance(matrix, torch.Tensor) else matrix.format


def _kind(matrix: Source) -> object:
    return _stored_format(matrix), transform_of(matrix)


def _stacked(matrices: Sequence[Source]) -> Source:
    """Concatenates the rows of matrices that have one format and one input transform."""
    if len(matrices) == 1:
        return matrices[0]
    return stacked_in_file(matrices, lambda: _stacked_in_memory(matrices)) or _stacked_in_memory(matrices)


def _stacked_in_memory(sources: Sequence[Source]) -> Stored:
    matrices = [in_memory(source) for source in sources]
    if not isinstance(first := matrices[0], CodedMatrix):
        return torch.cat(matrices)  # type: ignore[arg-type]
    fields = [name for name in ("codes", "scales", "minimums") if getattr(first, name) is not None]
    joined: dict[str, Any] = {name: torch.cat([getattr(matrix, name) for matrix in matrices]) for name in fields}
    return replace(first, **joined)


def cut(name: str, matrix: Source, columns: slice) -> Source:
    """Returns these `columns` of the matrix, or raises ValueError if its format cannot be cut there."""
    try:
        return matrix[ALL, columns]
    except ValueError as error:
        raise ValueError(f"{name} cannot be split over ranks: {error}") from None


def _empty_stack(count: int, weight: Weight) -> Stack:
    if isinstance(weight, PackedWeight):
        return PackedExperts.zeros(weight.format, (count, *weight.shape), weight.device)
    return weight.new_empty((count, *weight.shape))


class Loader:
    """Packs a checkpoint's tensors one at a time, so that no second copy of the model is ever in memory."""

    def __init__(
        self,
        tensors: Tensors,
        quant: str | None,
        report: Report,
        placement: Placement | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.adapters = adapters
        self.tensors = tensors
        self.quant = quant
        placement = placement or Placement()
        self.device = placement.device
        self.shard = placement.shard
        self.fp8_cache = placement.fp8_cache
        self.expert_parallelism = placement.expert_parallelism
        self._activation_dtype = placement.activation_dtype
        self.rotates = (
            False  # whether a linear layer that it quantises gets a Hadamard rotation, which spreads outliers
        )
        self.weight_bytes = 0
        self.streamed_bytes = 0  # of the weights that a step reads for one token
        self.quantised_products = 0.0  # that one token takes with those weights
        self.float_products = 0.0
        self._report = report
        self._warned = False

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self.floats(name, (size,))

    def floats(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        return self.tensors.read(name, shape).to(self.device, torch.float32, copy=True)

    def locate(self, name: str, shape: tuple[int, int]) -> FileMatrix | None:
        """Returns a matrix unread, if this loader can pack it straight from its file."""
        return self._if_packable(self.tensors.locate(name, shape))

    def matrix(self, name: str, shape: tuple[int, int]) -> Source:
        """Returns a matrix that is to be packed. It stays in its file if it can be packed from there."""
        return self.locate(name, shape) or self.tensors.matrix(name, shape)

    def matrix_in_stack(self, name: str, shape: tuple[int, int, int], index: int, rows: slice = ALL) -> Source:
        """Does what `matrix` does, for some `rows` of the matrix `index` of a stack."""
        located = self._if_packable(self.tensors.locate_in_stack(name, shape, index))
        return located[rows, ALL] if located else self.tensors.matrix_in_stack(name, shape, index, rows)

    def _if_packable(self, matrix: FileMatrix | None) -> FileMatrix | None:
        if matrix is None or backend_for(self.device) != "cpu":
            return None
        return matrix if matrix.format.bits or not is_k_quant(self.quant) else None  # a search needs all the floats

    def activation_dtype_for(self, weight: Weight | Stack) -> torch.dtype | None:
        """Returns the 16-bit type for a matmul with `weight`, or None for float32, which float32 weights keep."""
        return None if format_of(weight) == WeightFormat(torch.float32) else self._activation_dtype

    def _laid_out(self, matrix: Stored, quant: str | None) -> Weight:
        if isinstance(matrix, CodedMatrix):
            return matrix.packed(self.device)
        if quant is None and is_gpu(self.device):  # torch's product wants plain rows
            return matrix.to(self.device, memory_format=torch.contiguous_format, copy=True)
        matrix = matrix.to(self.device)
        if quant and is_k_quant(quant):
            return searched("weight", matrix, QUANTIZATIONS[quant], importance_of(matrix)).packed(self.device)
        return ops.pack_weight(matrix, quant)

    def _read_part(self, part: Part, in_features: int, merged: Mapping[str, int], columns: slice = ALL) -> Source:
        """Reads some rows and columns of a projection. A K-quant is rounded here, while the whole matrix is at hand.

        `merged` has the heights of the matrices that are computed together with it.
        """
        name = f"{part.name}.weight"
        whole = self.matrix(name, (part.out_features, in_features))
        own = cut(part.name, whole[part.rows, ALL], columns)
        quant = projection_quant(self.quant, name)
        if not (isinstance(whole, torch.Tensor) and isinstance(own, torch.Tensor) and quant and is_k_quant(quant)):
            return own
        self._report(part.name)
        importance = importance_in_layer(name, whole, self.tensors, merged)[columns]
        return searched(name, own.to(self.device), QUANTIZATIONS[quant], importance)

    def _projection(
        self, parts: Sequence[Part], matrix: Source, bias: torch.Tensor | None, in_features: int, columns: slice = ALL
    ) -> Linear:
        names = [part.name for part in parts]
        linear = self.linear(names, matrix, projection_quant(self.quant, names[0]), bias)
        lora = self._lora(self.adapters, parts, in_features, columns, linear) if self.adapters else None
        return replace(linear, lora=lora) if lora else linear

    def _lora(
        self, adapters: Adapters, parts: Sequence[Part], in_features: int, columns: slice, base: Linear
    ) -> LoRA | None:
        """Beside quantised weights the factors are float16, whose rounding is far below that of the weights."""
        dtype = torch.float16 if format_of(base.weight).bits else torch.float32
        shrinks: list[torch.Tensor] = []
        expansions = []
        ranks = outputs = slice(0, 0)
        for name, out_features, rows in parts:
            outputs = slice(outputs.stop, outputs.stop + len(torch.arange(out_features)[rows]))
            if factors := adapters.factors(name, (out_features, in_features), rows, columns):
                shrinks.append(factors[0])
                ranks = slice(ranks.stop, ranks.stop + factors[0].shape[1])
                expansions.append(Expansion(ranks, outputs, self.stack(factors[1].to(dtype))))
        return LoRA(adapters, self.stack(torch.cat(shrinks, 1).to(dtype)), expansions) if shrinks else None

    def stack(self, matrices: torch.Tensor) -> Stack:
        """Packs floats [count, out_features, in_features] that stay floats, and that each token reads whole."""
        gpu = is_gpu(self.device)
        stack = matrices.to(self.device, copy=True).contiguous() if gpu else ops.pack_experts(matrices)
        self.count(stack.nbytes)
        return stack

    def count(self, weight_bytes: int, streamed: float = 1) -> None:
        """Adds to the totals of weights. `streamed` is the share of these bytes that one token reads."""
        self.weight_bytes += weight_bytes
        self.streamed_bytes += int(weight_bytes * streamed)

    def _count_matmul(self, weight: Weight | Stack, streamed: float) -> None:
        """Counts a packed weight's bytes, and the products that one token takes with it."""
        self.count(weight.nbytes, streamed)
        if format_of(weight).bits:
            self.quantised_products += math.prod(weight.shape) * streamed
        else:
            self.float_products += math.prod(weight.shape) * streamed

    def _announce(self, name: str, matrix: Source, quant: str | None) -> None:
        self._report(name)
        format = _stored_format(matrix)
        if format.bits and quant and format != QUANTIZATIONS[quant] and not self._warned:
            warnings.warn(f"quant applies only to floats; {name} and others stay as they are stored", stacklevel=1)
            self._warned = True

    def _packed(self, name: str, matrix: Source, quant: str | None, streamed: float) -> Weight:
        self._announce(name, matrix, quant)
        packed: Weight | None = matrix.packed(quant) if isinstance(matrix, FileMatrix) else None
        if packed is None:
            stored = in_memory(matrix)
            try:
                packed = self._laid_out(stored, quant)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        self._count_matmul(packed, streamed)
        return packed

    def pack(self, name: str, matrix: Source, quant: str | None, streamed: float = 1) -> Weight:
        """Packs a matrix that has no input transform. `streamed` is the share of it that one token reads."""
        if transform_of(matrix) is not PLAIN:
            raise ValueError(f"{name} is stored for reordered or scaled inputs, which only a projection can take")
        return self._packed(name, matrix, quant, streamed)

    def linear(self, names: Sequence[str], matrix: Source, quant: str | None, bias: torch.Tensor | None) -> Linear:
        """Makes a linear layer of `matrix`, which holds rows of the projections `names`."""
        transform = transform_of(matrix)
        if self.rotates and quant and not _stored_format(matrix).bits:
            transform = InputTransform(rotation=math.gcd(matrix.shape[1], _ROTATED_INPUTS))
            matrix = ops.hadamard(cast(torch.Tensor, in_memory(matrix)).float(), block=transform.rotation)
        weight = self._packed(names[0], matrix, quant, 1)
        return Linear(
            weight=weight,
            bias=bias,
            transform=transform.to(self.device),
            activation_dtype=self.activation_dtype_for(weight),
        )

    def expert_linear(self, names: Sequence[str], matrices: Iterable[Source], streamed: float) -> ExpertLinear:
        """Stacks one projection of several experts, given a name and a matrix for each."""
        rest = iter(matrices)
        located = []
        for matrix in rest:
            located.append(matrix)
            if not isinstance(matrix, FileMatrix):  # so no more than one is in memory
                break
        if (experts := self._all_at_once(names[0], located)) is None:
            return self._one_by_one(names, itertools.chain(located, rest), streamed)
        self._count_matmul(experts, streamed)
        return ExpertLinear(weight=experts, transform=PLAIN, activation_dtype=self.activation_dtype_for(experts))

    def _all_at_once(self, name: str, matrices: Sequence[Source]) -> PackedExperts | None:
        """Packs experts straight from their file. Returns None if they cannot be, or if one of them has a fault."""
        height, width = matrices[0].shape
        if height % PANEL or not (whole := stacked_in_file(matrices, lambda: _stacked_in_memory(matrices))):
            return None
        quant = projection_quant(self.quant, name)
        self._announce(name, whole, quant)
        packed = whole.packed(quant)
        return None if packed is None else PackedExperts((len(matrices), height, width), packed)

    def _one_by_one(self, names: Sequence[str], matrices: Iterable[Source], streamed: float) -> ExpertLinear:
        experts: Stack | None = None
        transforms = []
        for index, (name, matrix) in enumerate(zip(names, matrices, strict=True)):
            packed = self._packed(name, matrix, projection_quant(self.quant, name), streamed)
            experts = _empty_stack(len(names), packed) if experts is None else experts
            transforms.append(transform_of(matrix))
            if (format_of(packed), transforms[-1].steps) != (format_of(experts), transforms[0].steps):
                raise ValueError(f"{name} is not stored in the same format as {names[0]}")
            experts[index] = packed  # type: ignore[assignment]
        assert experts is not None
        return ExpertLinear(
            weight=experts,
            transform=InputTransform.stack(transforms).to(self.device),
            activation_dtype=self.activation_dtype_for(experts),
        )

    def merged_column_parallel(self, in_features: int, parts: Sequence[Part], bias: bool) -> Projection:
        """Loads a merged column parallel layer, such as QKV: one projection that computes all `parts`, in order."""
        heights = {f"{part.name}.weight": part.out_features for part in parts}
        read = [(part, self._read_part(part, in_features, heights)) for part in parts]
        linears = []
        for _, run in itertools.groupby(read, lambda pair: _kind(pair[1])):
            alike, matrices = zip(*run, strict=True)
            biases = torch.cat([self.vector(f"{p.name}.bias", p.out_features)[p.rows] for p in alike]) if bias else None
            linears.append(self._projection(alike, _stacked(matrices), biases, in_features))
        return linears[0] if len(linears) == 1 else MixedFormatLinear(linears)

    def column_parallel(self, name: str, shape: tuple[int, int], bias: bool = False, rows: slice = ALL) -> Linear:
        """Loads a column parallel layer, of which this rank holds the output features `rows`. By default, all."""
        shift = self.vector(f"{name}.bias", shape[0])[rows] if bias else None
        part = Part(name, shape[0], rows)
        return self._projection([part], self._read_part(part, shape[1], {}), shift, shape[1])

    def row_parallel(self, name: str, shape: tuple[int, int], columns: slice, bias: bool) -> Linear:
        """Loads a row parallel layer, of which this rank holds the input features `columns`."""
        shift = self.shard.once(self.vector(f"{name}.bias", shape[0]) if bias else None)
        part = Part(name, shape[0])
        own = self._projection([part], self._read_part(part, shape[1], {}, columns), shift, shape[1], columns)
        if self.shard.ranks == 1:
            return own
        return RowParallelLinear(
            weight=own.weight,
            bias=own.bias,
            transform=own.transform,
            activation_dtype=own.activation_dtype,
            lora=own.lora,
            shard=self.shard,
        )
