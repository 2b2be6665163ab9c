"""The dense blocks of a transformer layer."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.internal import FLOATS, check, check_choice, check_rows, guarded, number, optional
from ._arguments import activation_of, check_integer, refuse, renaming_errors
from ._matmul import scaled_sum


def _check_linear(name: str, weight: Any, bias: Any, shape: tuple[int | None, int], device: torch.device) -> None:
    check(f"{name}_weight", weight, FLOATS, shape, device)
    optional(f"{name}_bias", bias, FLOATS, weight.shape[:1], device)


def _layer_norm(name: str, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> ops.Norm | None:
    if weight is None:
        refuse(f"without {name}_weight", **{f"{name}_bias": bias})
        return None
    weight = optional(f"{name}_weight", weight, FLOATS, input.shape[-1:], input.device)
    bias = optional(f"{name}_bias", bias, FLOATS, input.shape[-1:], input.device)
    return ops.Norm(weight, bias, number("eps", eps, 0), centered=True)


@guarded
def attention_project(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """y = input @ weight.T + bias or, with a residual, alpha * y + beta * residual."""
    options = {} if residual is None else scaled_sum(alpha, residual, beta)
    with renaming_errors(x="input"):
        return ops.linear(input, weight, bias, **options)


def _ffn(
    input: Tensor, up: tuple[Any, Any], down: tuple[Any, Any], gate: tuple[Any, Any], act_mode: str, **options: Any
) -> Tensor:
    """Checks and runs a feed-forward block, each of whose layers is given as (weight, bias)."""
    _check_linear("up_fc", *up, (None, input.shape[-1]), input.device)
    _check_linear("down_proj", *down, (None, len(up[0])), input.device)
    if gate[0] is None:
        refuse("without gate_up_proj_weight", gate_up_proj_bias=gate[1])
    else:
        _check_linear("gate_up_proj", *gate, up[0].shape, input.device)
        up, gate = gate, up  # `feed_forward` calls the activated branch the gate
    options |= {"gate": gate[0], "gate_bias": gate[1], "up_bias": up[1], "down_bias": down[1]}
    with renaming_errors(residual="input", gate="up_fc_weight"):
        return ops.feed_forward(input, up[0], down[0], activation=activation_of(act_mode), **options)


@guarded
def ffn(
    input: Tensor,
    up_fc_weight: Tensor,
    up_fc_bias: Tensor | None,
    down_proj_weight: Tensor,
    down_proj_bias: Tensor | None,
    gate_up_proj_weight: Tensor | None,
    gate_up_proj_bias: Tensor | None,
    act_mode: str,
) -> Tensor:
    """down_proj(act(up_fc(input)) * gate_up_proj(input)), where the last factor is optional."""
    check_rows("input", input)
    up = (up_fc_weight, up_fc_bias)
    down = (down_proj_weight, down_proj_bias)
    return _ffn(input, up, down, (gate_up_proj_weight, gate_up_proj_bias), act_mode)


@guarded
def fused_norm_attention_project(
    input: Tensor,
    q_weight: Tensor,
    q_bias: Tensor | None,
    k_weight: Tensor | None,
    k_bias: Tensor | None,
    v_weight: Tensor | None,
    v_bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    out_layout: str = "nthc",
    head_size: int = 1,
    norm_out: bool = False,
) -> Any:
    """Projects the layer norm of `input` [B, S, C] to [B, S, N] ("nthc") or [B, heads, S, head_size] ("nhtc").

    Returns q, then k and v if they have weights, then the normalised input if `norm_out`. A lone q is returned bare.
    """
    check("input", input, FLOATS, (None, None, None))
    check_choice("out_layout", out_layout, ("nthc", "nhtc"))
    weights: list[Any] = []
    biases = []
    for name, weight, bias in (("q", q_weight, q_bias), ("k", k_weight, k_bias), ("v", v_weight, v_bias)):
        if weight is None and name != "q":
            refuse(f"without {name}_weight", **{f"{name}_bias": bias})
            continue
        _check_linear(name, weight, bias, (None, input.shape[2]), input.device)
        weights.append(weight)
        biases.append(bias)
    if out_layout == "nhtc":
        check_integer("head_size", head_size, 1)
        if any(len(weight) % head_size for weight in weights):
            raise ValueError(f"head_size must divide the outputs of each weight, but it is {head_size}")
    norm = _layer_norm("norm", input, norm_weight, norm_bias, eps)
    normed = input.new_empty(input.shape) if norm_out and norm is not None else None
    with renaming_errors(x="input"):
        results = ops.project(input, weights, biases, norm=norm, norm_out=normed)
    if out_layout == "nhtc":
        results = [y.unflatten(2, (y.shape[2] // head_size, head_size)).transpose(1, 2).contiguous() for y in results]
    if norm_out:
        results.append(input.clone() if normed is None else normed)
    return tuple(results) if len(results) > 1 else results[0]


@guarded
def fused_norm_residual_ffn(
    input: Tensor,
    up_fc_weight: Tensor,
    up_fc_bias: Tensor | None,
    down_proj_weight: Tensor,
    down_proj_bias: Tensor | None,
    gate_up_proj_weight: Tensor | None,
    gate_up_proj_bias: Tensor | None,
    layernorm_weight: Tensor | None,
    layernorm_bias: Tensor | None,
    eps: float,
    act_mode: str,
    residual_is: str,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """f = `ffn` of the layer norm of `input`, or alpha * f + beta * the "input" or the "normed_input"."""
    check_rows("input", input)
    check_choice("residual_is", residual_is, ("input", "normed_input", "none"))
    norm = _layer_norm("layernorm", input, layernorm_weight, layernorm_bias, eps)
    normed = input if norm is None else ops.layer_norm(input, norm.weight, norm.shift, eps=norm.eps)
    options = {} if residual_is == "none" else scaled_sum(alpha, input if residual_is == "input" else normed, beta)
    up = (up_fc_weight, up_fc_bias)
    down = (down_proj_weight, down_proj_bias)
    return _ffn(normed, up, down, (gate_up_proj_weight, gate_up_proj_bias), act_mode, **options)
