"""Activations and gated units."""

import torch

from ..kernels.reference.activation import ACTIVATIONS
from ._checks import (
    FLOATS,
    as_matrix,
    check_apart,
    check_choice,
    check_rows,
    number,
    optional,
    output,
    rows_to_write,
    write_back,
)
from ._compound import check_routing, per_expert, routing_of
from ._dispatch import operator
from ._shortcut import shortcut
from ._skipped_rows import zero_rows_of_no_expert

ACTIVATION_NAMES = (*ACTIVATIONS, None)

_activate = operator("activate", mutates=["out"], check_values=check_routing)


@shortcut
def activate(
    x: torch.Tensor,
    activation: str | None,
    *,
    times: torch.Tensor | None = None,
    slope: float | None = None,
    bias: torch.Tensor | None = None,
    times_bias: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """activation(x + bias) * (times + times_bias), for floats [..., width].

    For a gated unit, pass the two views from `chunk(2, -1)`.

    activation: "relu", "relu2" (its square), "silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "softplus", "tanh",
        "hardtanh" (a clamp to 1), None, or "swiglu_oai". That is gpt-oss's gated unit,
        quick_gelu(min(x, 7)) * (clamp(times, -7, 7) + 1).
    times: in x's shape, or [..., 1] with one factor for each row.
    slope: turns "silu" into x * sigmoid(slope * x).
    bias, times_bias: [width] or, with `offsets`, [experts, width].
    offsets: as in `grouped_linear`. Rows of no expert are left alone in `out`, and are zeros in a new result.

    Returns `out`, which may be `x` or `times`, or a new tensor in x's dtype.
    """
    check_rows("x", x)
    check_choice("activation", activation, ACTIVATION_NAMES)
    if slope is not None and activation != "silu":
        raise ValueError(f"slope applies only to silu, not to {activation}")
    if times is None and times_bias is not None:
        raise ValueError("times_bias needs times")
    slope = None if slope is None else number("slope", slope)
    shape = x.shape
    device = x.device
    by_row = isinstance(times, torch.Tensor) and times.shape[-1:] == (1,)
    times = optional("times", times, FLOATS, (*shape[:-1], 1) if by_row else shape, device)
    routing = routing_of(offsets, None, device)
    bias = per_expert("bias", bias, routing, shape[-1], device)
    times_bias = per_expert("times_bias", times_bias, routing, shape[-1], device)
    result = output("out", out, shape, x.dtype, device)
    rows = as_matrix(x)
    factors = as_matrix(times)
    target = rows_to_write(result)
    if out is None:
        zero_rows_of_no_expert(result, routing.offsets)
    else:
        check_apart("out", target, or_same=True, x=rows, times=factors)
        check_apart("out", target, bias=bias, times_bias=times_bias, offsets=offsets)
    _activate(rows, bias, activation, slope, factors, times_bias, routing, target)
    write_back(result, target)
    return result
