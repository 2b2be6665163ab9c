"""Projections."""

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

Rows: TypeAlias = torch.Tensor | ops.QuantizedRows
Weight: TypeAlias = ops.PackedWeight | torch.Tensor  # a GPU leaves floats unpacked
Stack: TypeAlias = ops.PackedExperts | torch.Tensor

_ONE = torch.ones(1, 1)


@functools.cache
def one_on(device: torch.device) -> torch.Tensor:
    """Read-only float32 [1, 1]."""
    return _ONE.to(device)


def as_type(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, as a step that can be recorded."""
    return x if x.dtype == dtype else ops.activate(x, None, out=allocator(x.device)(x.shape, dtype))


@dataclass(frozen=True)
class Smoothed:
    """Inputs that are multiplied by `intake.smooth`, and then quantised in `group`."""

    group: Group
    intake: InputTransform


# How a layer's input may come quantised or narrowed already. None if it must be float32.
Feed: TypeAlias = Group | Smoothed | torch.dtype | None


def norm_options(feed: Feed, x: torch.Tensor) -> dict[str, Any]:
    """Those that make `ops.rms_norm` give its result for `x` in this form."""
    if feed is None or isinstance(feed, torch.dtype):
        return {} if x.dtype == (dtype := feed or torch.float32) else {"out": allocator(x.device)(x.shape, dtype)}
    return {"quantize": feed.group, "smooth": feed.intake.smooth} if isinstance(feed, Smoothed) else {"quantize": feed}


def _float_inputs(format: WeightFormat, narrow: torch.dtype | None) -> torch.dtype | None:
    """The type in which the tensor cores take floats for such weights. None if they stay as they come."""
    return narrow and (narrow if format.bits else format.dtype)


def _taken_in(
    x: torch.Tensor,
    intake: InputTransform,
    format: WeightFormat,
    narrow: torch.dtype | None,
    offsets: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
) -> Rows | ops.QuantizedTensor:
    """x as the codes expect it. The first step that can also gathers the rows `tokens`."""
    if intake.order is not None:
        x = reorder(x, intake.order, offsets=offsets, tokens=tokens)
        tokens = None
    if intake.rotation:
        x = ops.hadamard(x, block=intake.rotation)
    if intake.static:
        assert intake.smooth is not None
        codes = ops.quantize(x, intake.smooth, dtype=intake.dtype, offsets=offsets, tokens=tokens)
        return ops.QuantizedTensor(codes, one_on(x.device))
    if format.input_group and intake.dtype == torch.int8:
        return ops.quantize_rows(x, format.input_group, smooth=intake.smooth, offsets=offsets, tokens=tokens)
    if intake.dtype != torch.int8:
        return ops.quantize_groups(x if tokens is None else ops.embedding(tokens, x), codes="fp8")
    dtype = _float_inputs(format, narrow) or x.dtype
    return as_type(x, dtype) if tokens is None else ops.embedding(tokens, x, dtype=dtype)


@dataclass(frozen=True)
class Linear:
    """With `narrow`, results have that 16-bit type, unless they join the residual stream. That is always float32."""

    weight: Weight
    bias: torch.Tensor | None = None
    intake: InputTransform = field(default_factory=lambda: PLAIN)
    narrow: torch.dtype | None = None

    @property
    def group(self) -> Feed:
        intake = self.intake
        format = format_of(self.weight)
        if intake.steps != InputTransform(smooth=intake.smooth).steps:
            return None
        if (group := format.input_group) is None:
            return _float_inputs(format, self.narrow)
        return group if intake.smooth is None else Smoothed(group, intake)

    def fuses_with(self, gate: "Linear") -> bool:
        return (format_of(self.weight), self.intake) == (format_of(gate.weight), gate.intake)

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        inputs: Rows | ops.QuantizedTensor = x
        if isinstance(x, torch.Tensor) and (self.narrow or self.intake is not PLAIN):
            inputs = _taken_in(x, self.intake, format_of(self.weight), self.narrow)
        if "out" not in options:
            options["dtype"] = self.narrow if self.narrow and options.get("residual") is None else torch.float32
        return ops.linear(inputs, self.weight, self.bias, **options)


@dataclass(frozen=True)
class RowParallelLinear(Linear):
    """Holds some of the inputs. Every rank gets the whole result, in float32."""

    shard: Shard = WHOLE

    def __call__(self, x: Rows, residual: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        out = allocator(x.device)((x.shape[0], self.weight.shape[0]), torch.float32)
        return self.shard.sum(super().__call__(x, residual=self.shard.once(residual), out=out, **options))


@dataclass(frozen=True)
class GatheredLinear(Linear):
    """Holds some of the outputs. Only rank 0 gets the whole result, in `out`."""

    shard: Shard = WHOLE

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        out: torch.Tensor = options.pop("out")
        part = allocator(x.device)((x.shape[0], self.weight.shape[0]), out.dtype)
        self.shard.gather_columns(super().__call__(x, out=part, **options), out)
        return out


@dataclass(frozen=True)
class ExpertLinear:
    """One projection of all the experts of a layer."""

    weight: Stack
    intake: InputTransform
    narrow: torch.dtype | None = None

    def parts(self) -> list[torch.Tensor]:
        """All that belongs to an expert, as tensors whose first dimension is the expert."""
        weights = [self.weight] if isinstance(self.weight, torch.Tensor) else self.weight.parts()
        return weights + [vectors for vectors in (self.intake.order, self.intake.smooth) if vectors is not None]

    def fuses_with(self, gate: "ExpertLinear") -> bool:
        return (format_of(self.weight), self.intake) == (format_of(gate.weight), gate.intake)

    def __call__(
        self, x: torch.Tensor, offsets: torch.Tensor, tokens: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        """As `ops.grouped_linear`, on the rows `tokens` of x."""
        inputs = _taken_in(x, self.intake, format_of(self.weight), self.narrow, offsets, tokens)
        return ops.grouped_linear(inputs, self.weight, offsets, **options)


def common_feed(parts: Sequence[Linear]) -> Feed:
    return parts[0].group if all(part.group == parts[0].group for part in parts) else None


@dataclass(frozen=True)
class SplitLinear:
    """Projections of one input that would be one, if their formats did not differ."""

    parts: Sequence[Linear]

    @property
    def group(self) -> Feed:
        return common_feed(self.parts)

    def __call__(self, x: Rows) -> torch.Tensor:
        widths = [part.weight.shape[0] for part in self.parts]
        out = allocator(x.device)((x.shape[0], sum(widths)), self.parts[0].narrow or torch.float32)
        for part, columns in zip(self.parts, out.split_with_sizes(widths, 1), strict=True):
            part(x, out=columns)
        return out


Projection: TypeAlias = Linear | SplitLinear
