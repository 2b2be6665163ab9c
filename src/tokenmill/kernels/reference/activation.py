"""Activation functions by name."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from ...formats import Routing
from ...formats.options import SWIGLU_LIMIT
from .precision import upcast
from .routing import of_experts, routed_rows


def _quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "swiglu_oai": lambda x: _quick_gelu(x.clamp(max=SWIGLU_LIMIT)),
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "tanh": torch.tanh,
    "hardtanh": functional.hardtanh,
}


def activated(x: torch.Tensor, name: str | None) -> torch.Tensor:
    return x if name is None else ACTIVATIONS[name](x)


def gated_factor(up: torch.Tensor, name: str | None) -> torch.Tensor:
    """Returns what the activation `name` of a gate multiplies."""
    return up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1 if name == "swiglu_oai" else up


def activate(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    slope: float | None,
    times: torch.Tensor | None,
    times_bias: torch.Tensor | None,
    routing: Routing,
    out: torch.Tensor,
) -> None:
    rows, _, experts = routed_rows(routing, len(out), x.device)

    def biased(values: torch.Tensor, shift: torch.Tensor | None) -> torch.Tensor:
        return upcast(values[rows]) if shift is None else upcast(values[rows]) + upcast(of_experts(shift, experts))

    y = biased(x, bias)
    y = activated(y, activation) if slope is None else y * torch.sigmoid(slope * y)
    out[rows] = (y if times is None else y * gated_factor(biased(times, times_bias), activation)).to(out.dtype)
