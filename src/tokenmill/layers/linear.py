"""Projections."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from .. import ops
from ..formats import Group, WeightFormat
from ..formats.intake import PLAIN, Intake
from ..formats.memory import fresh
from ..ops._reorder import reorder

Rows: TypeAlias = torch.Tensor | ops.QuantizedRows

_UNSCALED = torch.ones(1, 1)


@dataclass(frozen=True)
class Smoothed:
    """Inputs that are multiplied by `intake.smooth`, and then quantised in `group`."""

    group: Group
    intake: Intake


Feed: TypeAlias = Group | Smoothed | None  # how a layer's input may come quantised already; None if it must be floats


def norm_options(feed: Feed) -> dict[str, Any]:
    """Those that make `ops.rms_norm` give its result in this form."""
    return {"quantize": feed.group, "smooth": feed.intake.smooth} if isinstance(feed, Smoothed) else {"quantize": feed}


def _taken_in(
    x: torch.Tensor,
    intake: Intake,
    format: WeightFormat,
    offsets: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
) -> Rows | ops.QuantizedTensor:
    """x as the codes expect it. The first step that can also gathers the rows `tokens`."""
    if intake.order is not None:
        x, tokens = reorder(x, intake.order, offsets=offsets, tokens=tokens), None
    if intake.rotation:
        x = ops.hadamard(x, block=intake.rotation)
    if intake.static:
        assert intake.smooth is not None
        codes = ops.quantize(x, intake.smooth, dtype=intake.dtype, offsets=offsets, tokens=tokens)
        return ops.QuantizedTensor(codes, _UNSCALED)
    if format.group and not format.floating and intake.dtype == torch.int8:
        return ops.quantize_rows(x, format.group, smooth=intake.smooth, offsets=offsets, tokens=tokens)
    x = x if tokens is None else ops.embedding(tokens, x)
    return x if intake.dtype == torch.int8 else ops.quantize_groups(x, codes="fp8")


@dataclass(frozen=True)
class Linear:
    weight: ops.PackedWeight
    bias: torch.Tensor | None = None
    intake: Intake = field(default_factory=lambda: PLAIN)

    @property
    def group(self) -> Feed:
        intake, group = self.intake, self.weight.group
        if group is None or self.weight.format.floating or intake.steps != Intake(smooth=intake.smooth).steps:
            return None
        return group if intake.smooth is None else Smoothed(group, intake)

    def fuses_with(self, gate: "Linear") -> bool:
        return (self.weight.format, self.intake) == (gate.weight.format, gate.intake)

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        ready = self.intake is PLAIN or not isinstance(x, torch.Tensor)
        inputs = x if ready else _taken_in(x, self.intake, self.weight.format)  # type: ignore[arg-type]
        return ops.linear(inputs, self.weight, self.bias, **options)


@dataclass(frozen=True)
class ExpertLinear:
    """One projection of all the experts of a layer."""

    weight: ops.PackedExperts
    intake: Intake

    def fuses_with(self, gate: "ExpertLinear") -> bool:
        return (self.weight.stacked.format, self.intake) == (gate.weight.stacked.format, gate.intake)

    def __call__(
        self, x: torch.Tensor, offsets: torch.Tensor, tokens: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        """As `ops.grouped_linear`, on the rows `tokens` of x."""
        inputs = _taken_in(x, self.intake, self.weight.stacked.format, offsets, tokens)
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
        out = fresh((x.shape[0], sum(widths)), torch.float32)
        for part, columns in zip(self.parts, out.split_with_sizes(widths, 1), strict=True):
            part(x, out=columns)
        return out


Projection: TypeAlias = Linear | SplitLinear
