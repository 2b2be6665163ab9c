"""Activations and gated units."""

import torch

from ..kernels.reference.activation import ACTIVATIONS
from ._checks import FLOATS, as_matrix, check_apart, check_choice, check_rows, number, optional, output, output_matrix
from ._dispatch import operator

_activate = operator("activate", mutates=["out"])


def activate(
    x: torch.Tensor,
    activation: str,
    *,
    times: torch.Tensor | None = None,
    slope: float | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """activation(x) * times, for floats [..., width]. For a gated unit, pass the two views from `chunk(2, -1)`.

    activation: "relu", "silu", "gelu", "gelu_tanh" or "quick_gelu".
    slope: turns "silu" into x * sigmoid(slope * x).

    Returns `out`, which may be `x` or `times`, or a new tensor in x's dtype.
    """
    check_rows("x", x)
    check_choice("activation", activation, [*ACTIVATIONS])
    if slope is not None and activation != "silu":
        raise ValueError(f"slope applies only to silu, not to {activation}")
    slope = None if slope is None else number("slope", slope)
    times = optional("times", times, FLOATS, x.shape, x.device)
    result = output("out", out, x.shape, x.dtype, x.device)
    rows, factors, target = as_matrix(x), as_matrix(times), output_matrix("out", result)
    if out is not None:
        check_apart("out", target, or_same=True, x=rows, times=factors)
    _activate(rows, activation, slope, factors, target)
    return result
