"""Activation functions by name."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from .precision import wide

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def activate(
    x: torch.Tensor, activation: str, slope: float | None, times: torch.Tensor | None, out: torch.Tensor
) -> None:
    y = ACTIVATIONS[activation](wide(x)) if slope is None else wide(x) * torch.sigmoid(slope * wide(x))
    out.copy_(y if times is None else y * wide(times))
