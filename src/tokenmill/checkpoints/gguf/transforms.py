"""What llama.cpp's converter does to a tensor, each with its inverse. Reorderings keep quantised codes as they are."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ...formats import CodedMatrix, Stored
from ...formats.input_transform import InputTransform, with_input_transform
from ..config import Config

# Given the model's config and the length of an axis, returns transformers' index for each index in the file.
Order = Callable[[Config, int], torch.Tensor]


def as_floats(stored: Stored) -> torch.Tensor:
    return stored if isinstance(stored, torch.Tensor) else stored.dequantize()


class Transform(abc.ABC):
    @abc.abstractmethod
    def apply(self, tensor: Stored, config: Config) -> Stored:
        """Returns transformers' `tensor` as a file holds it."""

    @abc.abstractmethod
    def undo(self, tensor: Stored, config: Config) -> Stored:
        """Returns a file's `tensor` as transformers holds it."""

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape that `apply` makes of this one."""
        return shape


@dataclass(frozen=True)
class Added(Transform):
    """A constant is added, such as the 1 of Gemma's norms."""

    constant: float

    def apply(self, tensor: Stored, config: Config) -> Stored:
        return as_floats(tensor).float() + self.constant

    def undo(self, tensor: Stored, config: Config) -> Stored:
        return as_floats(tensor).float() - self.constant


class NegatedExp(Transform):
    """The file holds -exp(x), as it does for the `A_log` of recurrent layers."""

    def apply(self, tensor: Stored, config: Config) -> Stored:
        return -as_floats(tensor).float().exp()

    def undo(self, tensor: Stored, config: Config) -> Stored:
        return (-as_floats(tensor).float()).log()


@dataclass(frozen=True)
class Rows(Transform):
    """The first axis is permuted: the rows of a matrix, or the values of a vector."""

    order: Order

    def apply(self, tensor: Stored, config: Config) -> Stored:
        return self._taken(tensor, self.order(config, tensor.shape[0]))

    def undo(self, tensor: Stored, config: Config) -> Stored:
        return self._taken(tensor, self.in_file(config, tensor.shape[0]))

    def in_file(self, config: Config, rows: int) -> torch.Tensor:
        """Returns the file's index for each of transformers' rows."""
        return self.order(config, rows).argsort()

    @staticmethod
    def _taken(tensor: Stored, rows: torch.Tensor) -> Stored:
        return tensor[rows] if isinstance(tensor, torch.Tensor) else tensor[rows, slice(None)]


@dataclass(frozen=True)
class Columns(Transform):
    """The last axis is permuted: the inputs of a matrix."""

    order: Order

    def apply(self, tensor: Stored, config: Config) -> Stored:
        return self._taken(tensor, self.order(config, tensor.shape[-1]))

    def undo(self, tensor: Stored, config: Config) -> Stored:
        return self._taken(tensor, self.order(config, tensor.shape[-1]).argsort())

    @staticmethod
    def _taken(tensor: Stored, columns: torch.Tensor) -> Stored:
        """Moves whole groups with their scales. If groups would be torn apart, the inputs are reordered instead."""
        if isinstance(tensor, torch.Tensor):
            return tensor[..., columns]
        group = tensor.format.group
        if not isinstance(group, int):  # one scale serves the whole row
            return replace(tensor, codes=tensor.codes.view(torch.uint8)[:, columns].view(tensor.codes.dtype))
        breaks = (columns.diff() != 1).nonzero().flatten() + 1
        run = math.gcd(len(columns), *breaks.tolist())  # columns move in aligned runs of this length
        if run % group:
            return with_input_transform(tensor, InputTransform(order=columns.argsort().int()))
        groups = columns[::group] // group
        moved: CodedMatrix = replace(
            tensor,
            format=replace(tensor.format, block=tensor.format.block and math.gcd(tensor.format.block, run)),
            codes=tensor.codes[:, columns],
            scales=tensor.scales[:, groups],
            minimums=None if tensor.minimums is None else tensor.minimums[:, groups],
        )
        return moved


def interleaved(heads: str) -> Rows:
    """The halves of each head are interleaved, for a RoPE that rotates adjacent pairs. `heads` is a config's key."""
    return Rows(lambda config, rows: torch.arange(rows).view(config.count(heads), 2, -1).mT.flatten())
