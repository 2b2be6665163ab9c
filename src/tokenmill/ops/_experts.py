"""Mixtures of experts.

Each token picks `top_k` experts. *Sorted rows* are those (token, choice) pairs in stable order of expert, and expert e
owns rows `offsets[e]` to `offsets[e + 1]`. A process that holds only some experts passes their slice of `offsets`, and
the other rows are neither computed nor summed. No shape depends on the routing, so all of this can be recorded.
"""

from typing import Any, Literal, NamedTuple

import torch

from ..formats import PANEL, PackedExperts, QuantizedRows
from ._checks import (
    FLOATS,
    INDICES,
    check,
    check_apart,
    check_choice,
    check_count,
    check_range,
    check_rows,
    number,
    optional,
    output,
    readable,
    unit_stride,
)
from ._dispatch import allocator, operator
from ._linear import embedding, multiply, pack_weight

_MOST_EXPERTS = 1 << 20


class SortedRows(NamedTuple):
    tokens: torch.Tensor  # int32 [tokens * top_k]: the token of each sorted row
    rows: torch.Tensor  # int32 [tokens, top_k]: the sorted row of each choice
    offsets: torch.Tensor  # int32 [experts + 1]


def _check_experts(experts: torch.Tensor, offsets: torch.Tensor) -> None:
    check_range("experts", experts, 0, len(offsets) - 2)


def _check_rows(results: torch.Tensor, rows: torch.Tensor) -> None:
    check_range("rows", rows, 0, len(results) - 1)


_route = operator("route", mutates=["weights", "experts"])
_sort_by_expert = operator("sort_by_expert", mutates=["tokens", "rows", "offsets"], check_values=_check_experts)
_combine_experts = operator("combine_experts", mutates=["out"], check_values=_check_rows)


def pack_experts(weights: torch.Tensor, quant: str | None = None) -> PackedExperts:
    """`pack_weight` for floats [experts, out_features, in_features]."""
    check("weights", weights, FLOATS, (None, None, None))
    experts, rows, width = weights.shape
    padded = torch.nn.functional.pad(weights, (0, 0, 0, -rows % PANEL)) if rows % PANEL else weights
    return PackedExperts((experts, rows, width), pack_weight(padded.flatten(0, 1), quant))


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    mask: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    best_groups: int | None = None,
    normalize: Literal["chosen", "all"] | None = None,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """(float32 weights, int32 experts), each [tokens, top_k] and best first, for `logits` [tokens, experts].

    mask: [tokens, experts]; multiplies the scores.
    bias: [experts]; added to the scores for ranking only. Among equal ranks the lower expert wins.
    groups: equal runs of experts, of which only the `best_groups` may be chosen from. A group ranks as its best
        expert does or, with a bias, as its best two together.
    normalize: divides the weights by the sum of the "chosen" scores or of "all". Then `scale` multiplies them.
    """
    check_rows("logits", logits)
    logits = readable("logits", logits, FLOATS, (None, None), logits.device)
    (tokens, count), device = logits.shape, logits.device
    check_choice("scoring", scoring, ["softmax", "sigmoid"])
    check_choice("normalize", normalize, ["chosen", "all", None])
    check_count("groups", groups, count)
    if count % groups:
        raise ValueError(f"groups must divide the {count} experts, not be {groups}")
    if best_groups is None and groups > 1:
        raise ValueError("groups needs best_groups")
    best_groups = 1 if best_groups is None else best_groups
    check_count("best_groups", best_groups, groups)
    check_count("top_k", top_k, count // groups * best_groups)
    mask, bias = optional("mask", mask, FLOATS, logits.shape, device), optional("bias", bias, FLOATS, (count,), device)
    weights, experts = (allocator(device)((tokens, top_k), dtype) for dtype in (torch.float32, torch.int32))
    _route(
        logits,
        scoring == "sigmoid",
        mask,
        bias,
        groups,
        best_groups,
        normalize,
        number("scale", scale),
        weights,
        experts,
    )
    return weights, experts


def sort_by_expert(experts: torch.Tensor, count: int) -> SortedRows:
    """Sorts the choices `experts` [tokens, top_k] among `count` experts. `embedding(tokens, x)` then gathers inputs."""
    check("experts", experts, INDICES, (None, None))
    check_count("count", count, _MOST_EXPERTS)
    if experts.shape[1] == 0 or experts.numel() >= 2**31:
        raise ValueError(f"experts must hold a choice for each token and fewer than 2^31, not {list(experts.shape)}")
    allocate = allocator(experts.device)
    result = SortedRows(*(allocate(shape, torch.int32) for shape in ((experts.numel(),), experts.shape, (count + 1,))))
    _sort_by_expert(unit_stride(experts), *result)
    return result


def _check_packed(name: str, weights: Any) -> None:
    if not isinstance(weights, PackedExperts):
        raise TypeError(f"{name} must come from pack_experts, not be {type(weights).__name__}")


def grouped_linear(
    x: torch.Tensor | QuantizedRows,
    weight: PackedExperts,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    gate: PackedExperts | None = None,
    gate_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`linear` on `x` [rows, in_features], where rows `offsets[e]` to `offsets[e + 1]` take expert e's weights.

    Biases are [experts, out_features]. Rows of the result that belong to no expert are not written. A row has the same
    bits as from `linear`.
    """
    _check_packed("weight", weight)
    if gate is not None:
        _check_packed("gate", gate)
        if gate.shape != weight.shape:
            raise ValueError(f"gate must have weight's shape {list(weight.shape)}, not {list(gate.shape)}")
    if isinstance(x, torch.Tensor | QuantizedRows) and len(x.shape) != 2:
        raise ValueError(f"x must have shape [rows, in_features], not {list(x.shape)}")
    offsets = readable("offsets", offsets, INDICES, (weight.shape[0] + 1,), weight.stacked.device)
    gates = None if gate is None else gate.stacked
    return multiply(x, weight.stacked, weight.shape[:2], bias, activation, gates, gate_bias, residual, offsets, out)


def combine_experts(
    results: torch.Tensor,
    weights: torch.Tensor,
    rows: torch.Tensor,
    *,
    offsets: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[t] = the sum over j, in order, of weights[t, j] * results[rows[t, j]], plus residual[t].

    results: [sorted rows, width]. weights, rows: [tokens, top_k]. With `offsets`, only rows from its first entry to its
    last are read. Returns `out`, which may be `residual`, or a new tensor [tokens, width] in the dtype of `results`.
    """
    check_rows("results", results)
    device = results.device
    results = readable("results", results, FLOATS, (None, None), device)
    rows = readable("rows", rows, INDICES, (None, None), device)
    weights = readable("weights", weights, FLOATS, rows.shape, device)
    offsets = optional("offsets", offsets, INDICES, (None,), device)
    if offsets is not None and offsets.shape[0] == 0:
        raise ValueError("offsets is empty")
    shape = rows.shape[0], results.shape[1]
    residual = optional("residual", residual, FLOATS, shape, device)
    result = output("out", out, shape, results.dtype, device)
    if out is not None:
        check_apart("out", out, results=results, weights=weights, rows=rows, offsets=offsets)
        check_apart("out", out, or_same=True, residual=residual)
    _combine_experts(results, weights, rows, offsets, residual, result)
    return result


def fused_moe(
    x: torch.Tensor,
    weights: torch.Tensor,
    experts: torch.Tensor,
    up: PackedExperts,
    down: PackedExperts,
    *,
    activation: str | None = "silu",
    gate: PackedExperts | None = None,
    up_bias: torch.Tensor | None = None,
    gate_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The weighted sum of the chosen experts' feed-forward blocks, for `x` [tokens, width], plus `residual`.

    weights, experts: [tokens, top_k], as from `route`.
    up, gate, down: the experts from `first_expert` on, of `total_experts` (by default, these are the last). Choices of
        other experts add nothing, so the results of several ranges sum to the whole.

    An expert computes down(activation(gate(x)) * up(x)) or, without a gate, down(activation(up(x))), in float32.
    Returns `out`, which may be `x` or `residual`, or a new tensor in x's dtype.
    """
    _check_packed("up", up)
    _check_packed("down", down)
    held, inner, width = up.shape
    check("x", x, FLOATS, (None, width), up.stacked.device)
    check("experts", experts, INDICES, (x.shape[0], None), x.device)
    if down.shape[0] != held or down.shape[2] != inner:
        raise ValueError(f"down must have shape [{held}, any, {inner}], not {list(down.shape)}")
    if type(first_expert) is not int or first_expert < 0:
        raise ValueError(f"first_expert must be an integer from 0, not {first_expert!r}")
    total = first_expert + held if total_experts is None else total_experts
    check_count("total_experts", total, _MOST_EXPERTS)
    if first_expert + held > total:
        raise ValueError(f"total_experts is {total}, but the {held} experts given start at {first_expert}")
    result = output("out", out, (x.shape[0], down.shape[1]), x.dtype, x.device)
    tokens, rows, offsets = sort_by_expert(experts, total)
    if x.shape[0] == 0:
        return result
    own = offsets[first_expert : first_expert + held + 1]
    inputs = embedding(tokens, x, dtype=torch.float32)
    hidden = grouped_linear(inputs, up, own, up_bias, activation=activation, gate=gate, gate_bias=gate_bias)
    results = grouped_linear(hidden, down, own, down_bias)
    return combine_experts(results, weights, rows, offsets=own, residual=residual, out=result)
