"""Mixture of experts (MoE): the top-k router, the sort by expert and the weighted combine."""

import torch

from ...formats import Routing
from .precision import upcast
from .routing import of_experts, routed_rows


def _best(scores: torch.Tensor, count: int) -> torch.Tensor:
    return scores.sort(descending=True, stable=True).indices[..., :count]


def route(
    logits: torch.Tensor,
    sigmoid: bool,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    groups: int,
    best_groups: int,
    normalize: str | None,
    eps: float,
    scale: float,
    weights: torch.Tensor,
    experts: torch.Tensor,
) -> None:
    scores = upcast(logits).sigmoid() if sigmoid else upcast(logits).softmax(-1)
    scores = scores if mask is None else scores * upcast(mask)
    lowest = torch.finfo(torch.float32).min
    ranks = (
        (scores if bias is None else scores + upcast(bias)).nan_to_num(lowest, neginf=lowest).unflatten(1, (groups, -1))
    )
    group_ranks = ranks.topk(1 if bias is None else min(2, ranks.shape[2])).values.sum(-1)
    dropped = torch.ones_like(group_ranks, dtype=torch.bool).scatter(1, _best(group_ranks, best_groups), False)
    chosen = _best(ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1), experts.shape[1])
    picked = scores.gather(1, chosen)
    if normalize:
        total = (picked if normalize == "chosen" else scores).sum(-1, keepdim=True) + eps
        picked = torch.where(total == 0, 0, picked / total)
    weights.copy_(picked * scale)
    experts.copy_(chosen)


def sort_by_expert(experts: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> None:
    order = experts.flatten().argsort(stable=True)
    tokens.copy_(order // experts.shape[1])
    rows.copy_(order.argsort().view(rows.shape))
    offsets.copy_((experts.flatten() < torch.arange(len(offsets), device=experts.device)[:, None]).sum(1))


def combine_experts(
    results: torch.Tensor,
    weights: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    own, _, experts = routed_rows(Routing(offsets), len(results), results.device)
    values = torch.zeros_like(upcast(results))
    values[own] = upcast(results[own]) if bias is None else upcast(results[own]) + upcast(of_experts(bias, experts))
    total = (values[rows] * upcast(weights)[..., None]).sum(1)
    out.copy_(total if residual is None else total + upcast(residual))
