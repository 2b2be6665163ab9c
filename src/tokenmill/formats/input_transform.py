"""Quantised matrices whose codes expect their inputs in another order, basis or scale than the model's."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .coded import CodedMatrix


def _same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))


@dataclass(frozen=True, eq=False)
class InputTransform:
    """The steps that a row of inputs takes before the matmul: act-order, Hadamard rotation, smoothing, rounding.

    For a stack of experts, the vectors are [experts, width].
    """

    order: torch.Tensor | None = None  # int32 [width]: column i of the codes takes input order[i]
    rotation: int = 0  # each run of this many inputs is multiplied by the orthonormal Hadamard matrix
    smooth: torch.Tensor | None = None  # float32 [width]: a factor for each input
    dtype: torch.dtype = torch.int8  # or float8_e4m3fn: what inputs are rounded to, for integer weights
    static: bool = False  # `smooth` alone brings the inputs into the range of `dtype`; they get no scales of their own

    @property
    def steps(self) -> tuple[Any, ...]:
        """Which steps apply. Experts can be stacked if theirs are equal."""
        return self.order is not None, self.rotation, self.smooth is not None, self.dtype, self.static

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, InputTransform) or self.steps != other.steps:
            return False
        return _same(self.order, other.order) and _same(self.smooth, other.smooth)

    def to(self, device: torch.device) -> "InputTransform":
        order, smooth = (None if vector is None else vector.to(device) for vector in (self.order, self.smooth))
        return self if self is PLAIN else replace(self, order=order, smooth=smooth)

    @classmethod
    def stack(cls, transforms: Sequence["InputTransform"]) -> "InputTransform":
        """Stacks the transforms of experts, whose `steps` must be equal."""

        def stacked(name: str) -> torch.Tensor | None:
            vectors = [getattr(transform, name) for transform in transforms]
            return None if vectors[0] is None else torch.stack(vectors)

        return (
            transforms[0]
            if transforms[0] is PLAIN
            else replace(transforms[0], order=stacked("order"), smooth=stacked("smooth"))
        )


PLAIN = InputTransform()


@dataclass(frozen=True, eq=False)
class TransformedMatrix(CodedMatrix):
    """A quantised matrix whose inputs must first pass through an `InputTransform`."""

    transform: InputTransform = field(kw_only=True)

    def __getitem__(self, index: tuple[Any, slice]) -> CodedMatrix:
        transform = self.transform
        columns = range(self.shape[1])[index[1]]
        if len(columns) < self.shape[1]:
            if transform.order is not None or any(
                end % (transform.rotation or 1) for end in (columns.start, columns.stop)
            ):
                raise ValueError(f"reordered or rotated inputs cannot be cut to {columns.start}:{columns.stop}")
            transform = transform if transform.smooth is None else replace(transform, smooth=transform.smooth[index[1]])
        return with_input_transform(super().__getitem__(index), transform)


def with_input_transform(matrix: CodedMatrix, transform: InputTransform) -> CodedMatrix:
    if transform == PLAIN:
        return matrix
    return TransformedMatrix(matrix.format, matrix.codes, matrix.scales, matrix.minimums, transform=transform)


def transform_of(matrix: object) -> InputTransform:
    return matrix.transform if isinstance(matrix, TransformedMatrix) else PLAIN
