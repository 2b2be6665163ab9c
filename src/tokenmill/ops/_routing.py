"""Sending tokens to experts, and gathering their results.

Each token picks `top_k` experts. *Sorted rows* are those (token, choice) pairs in stable order of expert, and expert e
owns rows `offsets[e]` to `offsets[e + 1]`. A process that holds only some experts passes their slice of `offsets`, and
the other rows are neither computed nor summed. No shape depends on the routing, so all of this can be recorded.
"""

from typing import Literal, NamedTuple

import torch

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
from ._compound import check_offsets, per_expert, routing_of
from ._dispatch import allocator, operator
from ._shortcut import shortcut

MOST_EXPERTS = 1 << 20


class SortedRows(NamedTuple):
    tokens: torch.Tensor
    rows: torch.Tensor
    offsets: torch.Tensor


def _check_experts(experts: torch.Tensor, offsets: torch.Tensor) -> None:
    check_range("experts", experts, 0, len(offsets) - 2)


def _check_rows(results: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor | None) -> None:
    check_range("rows", rows, 0, len(results) - 1)
    check_offsets(offsets, results)


_route = operator("route", mutates=["weights", "experts"])
_sort_by_expert = operator("sort_by_expert", mutates=["tokens", "rows", "offsets"], check_values=_check_experts)
_combine_experts = operator("combine_experts", mutates=["out"], check_values=_check_rows)


@shortcut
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
    eps: float = 0.0,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Routes each token to its `top_k` experts, by `logits` [tokens, experts].

    mask: [tokens, experts]; multiplies the scores.
    bias: [experts]; added to the scores for ranking only. Among equal ranks the lower expert wins.
    groups: equal runs of experts, of which only the `best_groups` may be chosen from. A group ranks as its best
        expert does or, with a bias, as its best two together.
    normalize: divides the weights by the sum of the "chosen" scores or of "all", plus `eps`.
    scale: multiplies the weights after that.

    Returns (float32 weights, int32 experts), each [tokens, top_k] and best first.
    """
    check_rows("logits", logits)
    logits = readable("logits", logits, FLOATS, (None, None), logits.device)
    tokens, count = logits.shape
    device = logits.device
    check_choice("scoring", scoring, ["softmax", "sigmoid"])
    check_choice("normalize", normalize, ["chosen", "all", None])
    eps = number("eps", eps)
    if eps < 0 or (eps and normalize is None):
        raise ValueError(f"eps needs normalize and must not be negative, but is {eps}")
    check_count("groups", groups, count)
    if count % groups:
        raise ValueError(f"groups must divide the {count} experts, not be {groups}")
    if best_groups is None and groups > 1:
        raise ValueError("groups needs best_groups")
    best_groups = 1 if best_groups is None else best_groups
    check_count("best_groups", best_groups, groups)
    check_count("top_k", top_k, count // groups * best_groups)
    mask = optional("mask", mask, FLOATS, logits.shape, device)
    bias = optional("bias", bias, FLOATS, (count,), device)
    weights, experts = (allocator(device)((tokens, top_k), dtype) for dtype in (torch.float32, torch.int32))
    _route(
        logits,
        scoring == "sigmoid",
        mask,
        bias,
        groups,
        best_groups,
        normalize,
        eps,
        number("scale", scale),
        weights,
        experts,
    )
    return weights, experts


@shortcut
def sort_by_expert(experts: torch.Tensor, count: int) -> SortedRows:
    """Sorts the choices `experts` [tokens, top_k] among `count` experts.

    Returns the named tuple (tokens, rows, offsets), all int32: [tokens * top_k], the token of each sorted row, with
    which `gather(x, tokens)` gathers the inputs; [tokens, top_k], the sorted row of each choice; and [count + 1].
    """
    check("experts", experts, INDICES, (None, None))
    check_count("count", count, MOST_EXPERTS)
    if experts.shape[1] == 0 or experts.numel() >= 2**31:
        raise ValueError(f"experts must hold a choice for each token and fewer than 2^31, not {list(experts.shape)}")
    allocate = allocator(experts.device)
    result = SortedRows(
        tokens=allocate((experts.numel(),), torch.int32),
        rows=allocate(experts.shape, torch.int32),
        offsets=allocate((count + 1,), torch.int32),
    )
    _sort_by_expert(unit_stride(experts), *result)
    return result


@shortcut
def combine_experts(
    results: torch.Tensor,
    weights: torch.Tensor,
    rows: torch.Tensor,
    *,
    offsets: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """out[t] = the sum over j, in order, of weights[t, j] * results[rows[t, j]], plus residual[t].

    results: [sorted rows, width]. weights, rows: [tokens, top_k]. With `offsets`, only rows from its first entry to its
    last are read, and `bias` [experts, width] may be added to each expert's rows.

    Returns `out`, which may be `residual`, or a new tensor [tokens, width] in the dtype of `results`.
    """
    check_rows("results", results)
    device = results.device
    results = readable("results", results, FLOATS, (None, None), device)
    rows = readable("rows", rows, INDICES, (None, None), device)
    weights = readable("weights", weights, FLOATS, rows.shape, device)
    routing = routing_of(offsets, None, device)
    offsets = routing.offsets
    bias = per_expert("bias", bias, routing, results.shape[1], device)
    shape = rows.shape[0], results.shape[1]
    residual = optional("residual", residual, FLOATS, shape, device)
    result = output("out", out, shape, results.dtype, device)
    if out is not None:
        check_apart("out", out, results=results, weights=weights, rows=rows, offsets=offsets, bias=bias)
        check_apart("out", out, or_same=True, residual=residual)
    _combine_experts(results, weights, rows, offsets, bias, residual, result)
    return result
