"""The dense blocks of a transformer layer, each as one call."""

from collections.abc import Sequence
from typing import Any

import torch

from ..formats import Matrix, Norm
from ..formats.weights import format_of
from ._checks import FLOATS, check, check_apart, check_rows, output
from ._compound import norm_of
from ._linear import Input, linear
from ._norm import layer_norm, rms_norm
from ._quantize import quantize_rows
from ._shortcut import shortcut
from ._weights import weight_of


def _normed(x: torch.Tensor, norm: Any, norm_out: Any, weights: Sequence[Matrix]) -> Input:
    """Returns x after the norm, quantised once if all the weights take it in the same groups."""
    check_rows("x", x)
    groups = {format_of(weight).input_group for weight in weights}
    group = groups.pop() if len(groups) == 1 else None
    norm = norm_of("norm", norm, x.shape[-1], x.device)
    if norm is None:
        if norm_out is not None:
            raise ValueError("norm_out needs a norm")
        return x if group is None else quantize_rows(x, group)
    normalize = layer_norm if norm.centered else rms_norm
    if norm_out is None:
        return normalize(x, norm.weight, norm.shift, eps=norm.eps, quantize=group)  # type: ignore[no-any-return]
    check_apart("norm_out", output("norm_out", norm_out, x.shape, x.dtype, x.device), or_same=True, x=x)
    return _normed(normalize(x, norm.weight, norm.shift, eps=norm.eps, out=norm_out), None, None, weights)


def _projection(name: str, weight: Any, bias: Any, features: int, device: torch.device) -> Matrix:
    weight = weight_of(name, weight, 2, device)
    if weight.shape[1] != features:
        raise ValueError(f"{name} must take {features} features, not {weight.shape[1]}")
    if bias is not None:
        check("biases" if name == "weights" else f"{name}_bias", bias, FLOATS, weight.shape[:1], device)
    return weight  # type: ignore[no-any-return]


@shortcut
def project(
    x: torch.Tensor,
    weights: Sequence[Matrix],
    biases: Sequence[torch.Tensor | None] | None = None,
    *,
    norm: Norm | None = None,
    norm_out: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Applies a norm to `x` [..., width], and then a `linear` with each weight, as for queries, keys and values.

    `norm_out` receives the normalised x. Returns a new tensor [..., out_features] in x's dtype for each weight.
    """
    check_rows("x", x)
    if not isinstance(weights, list | tuple) or not weights:
        raise TypeError("weights must be a list of at least one matrix")
    biases = [None] * len(weights) if biases is None else biases
    if not isinstance(biases, list | tuple) or len(biases) != len(weights):
        raise ValueError(f"biases must be a list of {len(weights)}")
    weights = [_projection("weights", w, b, x.shape[-1], x.device) for w, b in zip(weights, biases, strict=True)]
    inputs = _normed(x, norm, norm_out, weights)
    return [linear(inputs, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


@shortcut
def feed_forward(
    x: torch.Tensor,
    up: Matrix,
    down: Matrix,
    *,
    activation: str | None = "silu",
    gate: Matrix | None = None,
    up_bias: torch.Tensor | None = None,
    gate_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    residual_scale: float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """scale * down(activation(gate(n)) * up(n)) + residual_scale * residual, where n is the `norm` of x [..., width].

    Without a gate, the activation takes up(n). Values between the steps have x's dtype. Returns `out`, which may be
    `x` or `residual`, or a new tensor in x's dtype.
    """
    check_rows("x", x)
    up = _projection("up", up, up_bias, x.shape[-1], x.device)
    down = _projection("down", down, down_bias, up.shape[0], x.device)
    hidden = linear(_normed(x, norm, None, [up]), up, up_bias, activation=activation, gate=gate, gate_bias=gate_bias)
    return linear(hidden, down, down_bias, residual=residual, scale=scale, residual_scale=residual_scale, out=out)
