"""The grouped matmuls of a mixture of experts. `_routing` describes sorted rows and their offsets."""

import torch

from ..formats import Epilogue, PackedExperts, QuantizedTensor
from ..formats.weights import format_of
from ._checks import FLOATS, INDICES, check, check_count, output, readable
from ._linear import Input, multiply
from ._quantize import quantize_rows
from ._routing import MOST_EXPERTS, combine_experts, sort_by_expert
from ._rows import embedding
from ._shortcut import shortcut
from ._weights import weight_of

Experts = torch.Tensor | QuantizedTensor | PackedExperts  # [experts, out_features, in_features]


@shortcut
def grouped_linear(
    x: Input,
    weight: Experts,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Experts | None = None,
    gate_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    scale: torch.Tensor | float = 1.0,
    residual_scale: torch.Tensor | float = 1.0,
    smooth: torch.Tensor | None = None,
    weight_only: bool = False,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes a grouped GEMM: a `linear` in which rows `offsets[e]` to `offsets[e + 1]` take expert e's weights.

    x: [rows, in_features].
    Weights are [experts, out_features, in_features]: floats, a `QuantizedTensor`, or from `pack_experts`. Biases are
    [experts, out_features]. `smooth` may be [experts, in_features], and the scales float32 [experts].

    Rows of no expert are left alone in `out`, and are zeros in a new result. A row has the same bits as from `linear`.
    """
    weight = weight_of("weight", weight, 3, None)
    if isinstance(x, Input) and len(x.shape) != 2:
        raise ValueError(f"x must have shape [rows, in_features], not {list(x.shape)}")
    offsets = readable("offsets", offsets, INDICES, (weight.shape[0] + 1,), weight.device)
    epilogue = Epilogue(
        bias=bias,
        gate_bias=gate_bias,
        activation=activation,
        residual=residual,
        scale=scale,
        residual_scale=residual_scale,
    )
    return multiply(
        x,
        weight,
        epilogue,
        gate=gate,
        smooth=smooth,
        weight_only=weight_only,
        offsets=offsets,
        dtype=dtype,
        out=out,
        zero_skipped=True,
    )


def _sorted_input(
    x: torch.Tensor,
    weight: Experts,
    tokens: torch.Tensor,
    offsets: torch.Tensor,
    smooth: torch.Tensor | None,
    weight_only: bool,
) -> Input:
    """Gathers the rows, and quantises them on the way if the weight takes them so."""
    format = format_of(weight)
    if smooth is not None and (weight_only or not format.bits):
        raise ValueError("a smooth needs quantised weights, and excludes weight_only")
    group = format.input_group if smooth is None else "row"
    if group is None or weight_only:
        return embedding(tokens, x)
    return quantize_rows(x, group, smooth=smooth, offsets=offsets, tokens=tokens)


@shortcut
def fused_moe(
    x: torch.Tensor,
    weights: torch.Tensor,
    experts: torch.Tensor,
    up: Experts,
    down: Experts,
    *,
    activation: str | None = "silu",
    gate: Experts | None = None,
    up_bias: torch.Tensor | None = None,
    gate_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    up_smooth: torch.Tensor | None = None,
    down_smooth: torch.Tensor | None = None,
    weight_only: bool = False,
    residual: torch.Tensor | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes the weighted sum of the chosen experts' MLPs, for `x` [tokens, hidden_size], plus `residual`.

    weights, experts: [tokens, top_k], as from `route`.
    up, gate, down: the experts from `first_expert` on, of `total_experts` (by default, these are the last). Choices of
        other experts add nothing, so the results of several ranges sum to the whole.
    up_smooth, down_smooth, weight_only: as in `grouped_linear`, for the inputs of the two products.

    An expert computes down(activation(gate(x)) * up(x)) or, without a gate, down(activation(up(x))), in float32.
    Returns `out`, which may be `x` or `residual`, or a new tensor in x's dtype.
    """
    up = weight_of("up", up, 3, None)
    down = weight_of("down", down, 3, up.device)
    local_experts, intermediate_size, hidden_size = up.shape
    check("x", x, FLOATS, (None, hidden_size), up.device)
    check("experts", experts, INDICES, (x.shape[0], None), x.device)
    check("weights", weights, FLOATS, experts.shape, x.device)
    if down.shape[0] != local_experts or down.shape[2] != intermediate_size:
        raise ValueError(f"down must have shape [{local_experts}, any, {intermediate_size}], not {list(down.shape)}")
    for name, bias, size in (("up_bias", up_bias, intermediate_size), ("down_bias", down_bias, down.shape[1])):
        if bias is not None:
            check(name, bias, FLOATS, (local_experts, size), x.device)
    for name, smooth, size in (("up_smooth", up_smooth, hidden_size), ("down_smooth", down_smooth, intermediate_size)):
        if smooth is not None:
            check(name, smooth, FLOATS, (size,) if getattr(smooth, "ndim", 1) == 1 else (local_experts, size), x.device)
    check_count("first_expert", first_expert, MOST_EXPERTS - 1, least=0)
    total = first_expert + local_experts if total_experts is None else total_experts
    check_count("total_experts", total, MOST_EXPERTS)
    if first_expert + local_experts > total:
        raise ValueError(f"total_experts is {total}, but the {local_experts} experts given start at {first_expert}")
    result = output("out", out, (x.shape[0], down.shape[1]), x.dtype, x.device)
    tokens, rows, offsets = sort_by_expert(experts, total)
    if x.shape[0] == 0:
        return result
    own = offsets[first_expert : first_expert + local_experts + 1]
    inputs = _sorted_input(x, up, tokens, own, up_smooth, weight_only)
    first = Epilogue(bias=up_bias, gate_bias=gate_bias, activation=activation)
    hidden = multiply(inputs, up, first, gate=gate, weight_only=weight_only, offsets=own, dtype=torch.float32)
    results = multiply(hidden, down, Epilogue(bias=down_bias), smooth=down_smooth, weight_only=weight_only, offsets=own)
    return combine_experts(results, weights, rows, offsets=own, residual=residual, out=result)


@shortcut
def mul_mat_id(weight: Experts, x: torch.Tensor, experts: torch.Tensor, *, weight_only: bool = False) -> torch.Tensor:
    """out[t, j] = weight[experts[t, j]] @ x[t, j], with no routing weights and no sum.

    x: [tokens, top_k, in_features], or [tokens, 1, in_features] for all choices. experts: [tokens, top_k].
    Returns a new tensor [tokens, top_k, out_features] in x's dtype.
    """
    weight = weight_of("weight", weight, 3, None)
    check("experts", experts, INDICES, (None, None), weight.device)
    count, out_features, in_features = weight.shape
    tokens, top_k = experts.shape
    shared = getattr(x, "ndim", 0) == 3 and x.shape[1] == 1
    check("x", x, FLOATS, (tokens, 1 if shared else top_k, in_features), weight.device)
    sources, rows, offsets = sort_by_expert(experts if shared else experts.reshape(-1, 1), count)
    if tokens == 0:
        return x.new_empty(0, top_k, out_features)
    inputs = _sorted_input(x.flatten(0, 1), weight, sources, offsets, None, weight_only)
    results = multiply(inputs, weight, Epilogue(), weight_only=weight_only, offsets=offsets)
    return embedding(rows.view(tokens, top_k), results)
