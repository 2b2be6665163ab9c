"""Linear layers over packed weights: plain, row parallel, the parallel head, and those of experts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from .. import ops
from ..formats import Group, WeightFormat
from ..formats.input_transform import PLAIN, InputTransform
from ..formats.weights import format_of
from ..ops.internal import allocator, reorder
from ..parallel import WHOLE, Shard
from .lora import LoRA

Rows: TypeAlias = torch.Tensor | ops.QuantizedRows
Weight: TypeAlias = ops.PackedWeight | torch.Tensor  # a GPU leaves floats unpacked
Stack: TypeAlias = ops.PackedExperts | torch.Tensor

_ONE = torch.ones(1, 1)


@functools.cache
def one_on(device: torch.device) -> torch.Tensor:
    """Returns a read-only float32 [1, 1] that holds 1."""
    return _ONE.to(device)


def as_type(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns `x` if it has this dtype, and otherwise a converted copy."""
    return x if x.dtype == dtype else ops.cast(x, dtype)


@dataclass(frozen=True)
class Smoothed:
    """The input format of SmoothQuant: inputs are multiplied by `transform.smooth` and quantised in `group`."""

    group: Group
    transform: InputTransform


# The form in which a layer can take its input from the norm before it: quantised in groups, smoothed and quantised, or
# as 16-bit floats. None if it must be float32.
InputFormat: TypeAlias = Group | Smoothed | torch.dtype | None


def _float_input_dtype(format: WeightFormat, activation_dtype: torch.dtype | None) -> torch.dtype | None:
    """Returns the dtype in which the tensor cores take floats for such weights, or None if they stay as they come."""
    return activation_dtype and (activation_dtype if format.bits else format.dtype)


def _transformed_input(
    x: torch.Tensor,
    transform: InputTransform,
    format: WeightFormat,
    activation_dtype: torch.dtype | None,
    offsets: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
) -> Rows | ops.QuantizedTensor:
    """Applies the input transform: reorders, rotates and quantises `x` as the weight's codes expect.

    The first step that is able to also gathers the rows `tokens`.
    """
    if transform.order is not None:
        x = reorder(x, transform.order, offsets=offsets, tokens=tokens)
        tokens = None
    if transform.rotation:
        x = ops.hadamard(x, block=transform.rotation)
    if transform.static:
        assert transform.smooth is not None
        codes = ops.quantize(x, transform.smooth, dtype=transform.dtype, offsets=offsets, tokens=tokens)
        return ops.QuantizedTensor(codes, one_on(x.device))
    if format.input_group and transform.dtype == torch.int8:
        return ops.quantize_rows(x, format.input_group, smooth=transform.smooth, offsets=offsets, tokens=tokens)
    if transform.dtype != torch.int8:
        return ops.quantize_groups(x if tokens is None else ops.gather(x, tokens), codes="fp8")
    dtype = _float_input_dtype(format, activation_dtype) or x.dtype
    return as_type(x, dtype) if tokens is None else ops.gather(x, tokens, dtype=dtype)


@dataclass(frozen=True)
class Linear:
    """A linear layer, or this rank's output features of a column parallel one.

    With `activation_dtype`, results have that 16-bit type, unless they join the residual stream, which is float32.
    """

    weight: Weight
    bias: torch.Tensor | None = None
    transform: InputTransform = field(default_factory=lambda: PLAIN)
    activation_dtype: torch.dtype | None = None
    lora: LoRA | None = None

    @property
    def input_format(self) -> InputFormat:
        transform = self.transform
        format = format_of(self.weight)
        if self.lora or transform.steps != InputTransform(smooth=transform.smooth).steps:
            return None
        if (group := format.input_group) is None:
            return _float_input_dtype(format, self.activation_dtype)
        return group if transform.smooth is None else Smoothed(group=group, transform=transform)

    def fuses_with(self, gate: "Linear") -> bool:
        """Whether one launch can compute both this projection and `gate`."""
        alike = (format_of(self.weight), self.transform) == (format_of(gate.weight), gate.transform)
        return alike and not (self.lora or gate.lora)

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        inputs: Rows | ops.QuantizedTensor = x
        if isinstance(x, torch.Tensor) and (self.activation_dtype or self.transform is not PLAIN):
            inputs = _transformed_input(x, self.transform, format_of(self.weight), self.activation_dtype)
        if "out" not in options:
            options["dtype"] = (
                self.activation_dtype if self.activation_dtype and options.get("residual") is None else torch.float32
            )
        if self.lora is None:
            return ops.linear(inputs, self.weight, self.bias, **options)
        assert isinstance(x, torch.Tensor)
        activation = options.pop("activation", None)  # which no layer combines with a scale or a residual
        y = ops.linear(inputs, self.weight, self.bias, **options)
        self.lora.add(x, y, options.get("scale", 1.0))
        return ops.activate(y, activation, out=y) if activation else y


@dataclass(frozen=True)
class RowParallelLinear(Linear):
    """A row parallel linear layer: it holds some input features, and an all-reduce gives every rank the float32 sum."""

    shard: Shard = WHOLE

    def __call__(self, x: Rows, residual: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        out = allocator(x.device)((x.shape[0], self.weight.shape[0]), torch.float32)
        return self.shard.sum(super().__call__(x, residual=self.shard.once(residual), out=out, **options))


@dataclass(frozen=True)
class ParallelLMHead(Linear):
    """A vocabulary parallel head: it holds some output features, and only rank 0 gathers all of them, in `out`."""

    shard: Shard = WHOLE

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        out: torch.Tensor = options.pop("out")
        part = allocator(x.device)((x.shape[0], self.weight.shape[0]), out.dtype)
        self.shard.gather_columns(super().__call__(x, out=part, **options), out)
        return out


@dataclass(frozen=True)
class ExpertLinear:
    """One projection of all the experts of a layer, computed as a grouped GEMM."""

    weight: Stack
    transform: InputTransform
    activation_dtype: torch.dtype | None = None

    def parts(self) -> list[torch.Tensor]:
        """Returns all that belongs to the experts, as tensors whose first dimension is the expert."""
        weights = [self.weight] if isinstance(self.weight, torch.Tensor) else self.weight.parts()
        return weights + [vectors for vectors in (self.transform.order, self.transform.smooth) if vectors is not None]

    def fuses_with(self, gate: "ExpertLinear") -> bool:
        return (format_of(self.weight), self.transform) == (format_of(gate.weight), gate.transform)

    def __call__(
        self, x: Rows, offsets: torch.Tensor, tokens: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        """Computes `ops.grouped_linear` on the rows `tokens` of x, or on rows that are sorted and quantised already."""
        if not isinstance(x, torch.Tensor):
            return ops.grouped_linear(x, self.weight, offsets, **options)
        inputs = _transformed_input(x, self.transform, format_of(self.weight), self.activation_dtype, offsets, tokens)
        return ops.grouped_linear(inputs, self.weight, offsets, **options)


def common_input_format(parts: Sequence[Linear]) -> InputFormat:
    return parts[0].input_format if all(part.input_format == parts[0].input_format for part in parts) else None


@dataclass(frozen=True)
class MixedFormatLinear:
    """A merged column parallel layer whose parts are stored in different formats, and so take a launch each."""

    parts: Sequence[Linear]

    @property
    def input_format(self) -> InputFormat:
        return common_input_format(self.parts)

    def __call__(self, x: Rows) -> torch.Tensor:
        widths = [part.weight.shape[0] for part in self.parts]
        out = allocator(x.device)((x.shape[0], sum(widths)), self.parts[0].activation_dtype or torch.float32)
        for part, columns in zip(self.parts, out.split_with_sizes(widths, 1), strict=True):
            part(x, out=columns)
        return out


Projection: TypeAlias = Linear | MixedFormatLinear
