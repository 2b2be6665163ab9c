"""Mixture of experts (MoE): the top-k router, the sort by expert and the combine. The grouped GEMM is in `matmul`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Routing
from .activation import sigmoid as logistic
from .runtime import (
    Routes,
    Tiling,
    View,
    count_of,
    launch,
    load,
    load_raw,
    next_power_of_two,
    routed,
    routes_of,
    store,
    tile_of,
    tiling,
    varying,
    view,
)

_NEG_INF = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_CHOICES = tl.constexpr(1024)  # sorted at a time


class _Router(NamedTuple):
    """The settings of the top-k router. In a tile, each group of experts is padded to a power of two."""

    group_size: int
    groups: int
    topk_groups: int
    top_k: int
    eps: float
    scale: float
    GROUP_SIZE: Any
    TOP_K: Any
    GROUPED: Any
    SIGMOID: Any
    NORMALIZE: Any


@triton.jit
def _best(ranks: tl.tensor, left: tl.tensor, AXIS: tl.constexpr, places: tl.tensor) -> tl.tensor:
    """Marks the best of those that are `left`. Among equal ones the first wins."""
    ranks = tl.where(left, ranks, _NEG_INF)
    equal = left & (ranks == tl.max(ranks, AXIS, keep_dims=True))
    return places == tl.min(tl.where(equal, places, ranks.shape[AXIS]), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(ranks: tl.tensor, exists: tl.tensor, router: _Router, BY_TWO: tl.constexpr) -> tl.tensor:
    """Masks the experts outside the best groups, as in DeepSeek's group-limited routing."""
    HEIGHT: tl.constexpr = ranks.shape[0]
    GROUPS: tl.constexpr = ranks.shape[1] // router.GROUP_SIZE
    members = tl.reshape(tl.where(exists, ranks, _NEG_INF), (HEIGHT, GROUPS, router.GROUP_SIZE))
    group_ranks = tl.max(members, 2)
    if BY_TWO and router.GROUP_SIZE > 1:
        best = _best(members, members > _NEG_INF, 2, tl.arange(0, router.GROUP_SIZE)[None, None, :])
        group_ranks += tl.max(tl.where(best, _NEG_INF, members), 2)
    groups = tl.arange(0, GROUPS)[None, :]
    taken = tl.zeros((HEIGHT, GROUPS), tl.int1)
    for _ in range(router.topk_groups):
        taken |= _best(group_ranks, ~taken & (groups < router.groups), 1, groups)
    return exists & tl.reshape(tl.broadcast_to(taken[:, :, None], members.shape), ranks.shape)


@triton.jit
def _route(
    tiles: Tiling, logits: View, mask: View | None, bias: View | None, router: _Router, weights: View, experts: View
) -> None:
    tokens, _, row_mask, _ = tile_of(tiles, tl.program_id(0))
    places = tl.arange(0, tiles.BLOCK_N)[None, :]
    expert = places // router.GROUP_SIZE * router.group_size + places % router.GROUP_SIZE
    exists = (places // router.GROUP_SIZE < router.groups) & (places % router.GROUP_SIZE < router.group_size)
    scores = tl.where(exists, load(logits, (tokens, expert), row_mask & exists), _NEG_INF)
    if router.SIGMOID:
        scores = logistic(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    if mask is not None:
        scores *= load(mask, (tokens, expert), row_mask & exists)
    ranks = scores if bias is None else scores + load(bias, (expert,), exists)
    ranks = tl.where(ranks > _LOWEST, ranks, _LOWEST)  # NaN too

    left = (
        _in_best_groups(ranks, exists, router, bias is not None)
        if router.GROUPED
        else tl.broadcast_to(exists, ranks.shape)
    )
    choices = tl.arange(0, router.TOP_K)[None, :]
    picked = tl.zeros((tiles.BLOCK_M, router.TOP_K), tl.float32)
    for choice in range(router.top_k):
        best = _best(ranks, left, 1, places)
        store(experts, (tokens, choice), tl.sum(tl.where(best, expert, 0), 1, keep_dims=True), row_mask)
        picked = tl.where(choices == choice, tl.sum(tl.where(best, scores, 0.0), 1, keep_dims=True), picked)
        left &= ~best
    if router.NORMALIZE != "":
        total = tl.sum(picked if router.NORMALIZE == "chosen" else scores, 1, keep_dims=True) + router.eps
        picked = tl.where(total == 0, 0.0, picked / total)
    store(weights, (tokens, choices), picked * router.scale, row_mask & (choices < router.top_k))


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
    tokens, top_k = experts.shape
    group_size = logits.shape[1] // groups
    router = _Router(
        group_size=group_size,
        groups=groups,
        topk_groups=best_groups,
        top_k=top_k,
        eps=eps,
        scale=scale,
        GROUP_SIZE=tl.constexpr(next_power_of_two(group_size)),
        TOP_K=tl.constexpr(next_power_of_two(top_k)),
        GROUPED=tl.constexpr(best_groups < groups),
        SIGMOID=tl.constexpr(sigmoid),
        NORMALIZE=tl.constexpr(normalize or ""),
    )
    tiles = tiling(tokens, groups * next_power_of_two(group_size), whole_rows=True, values=512)
    tensors = view(logits), view(mask), view(bias), router, view(weights), view(experts)
    launch(_route, tiles.grid, tiles, *tensors, warps=tiles.warps)


@triton.jit
def _sort_by_expert(
    experts: View, choices: tl.tensor, top_k: tl.tensor, tokens: View, rows: View, offsets: View
) -> None:
    """Each program places one expert's choices, after those of all lower experts. The last has none."""
    own = tl.program_id(0)
    choices = count_of(choices)
    row = 0
    for first in range(0, choices, _CHOICES):
        each = first + tl.arange(0, _CHOICES)
        lower = (each < choices) & (load_raw(experts, (each // top_k, each % top_k), each < choices) < own)
        row += tl.sum(lower.to(tl.int32))
    tl.store(offsets.pointer + own, row)
    for first in range(0, choices, _CHOICES):
        each = first + tl.arange(0, _CHOICES)
        token = each // top_k
        choice = each % top_k
        chosen = (each < choices) & (load_raw(experts, (token, choice), each < choices) == own)
        places = row + tl.cumsum(chosen.to(tl.int32), 0) - 1
        store(tokens, (places,), token, chosen)
        store(rows, (token, choice), places, chosen)
        row += tl.sum(chosen.to(tl.int32))


def sort_by_expert(experts: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> None:
    results = view(tokens), view(rows), view(offsets)
    launch(_sort_by_expert, (offsets.shape[0],), view(experts), varying(experts.numel()), experts.shape[1], *results)


@triton.jit
def _combine_experts(
    tiles: Tiling,
    routes: Routes,
    results: View,
    weights: View,
    rows: View,
    top_k: tl.tensor,
    bias: View | None,
    residual: View | None,
    out: View,
) -> None:
    tokens, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    total = tl.zeros((tiles.BLOCK_M, tiles.BLOCK_N), tl.float32)
    for choice in range(top_k):
        row, expert, own = routed(routes, load_raw(rows, (tokens, choice), row_mask), row_mask)
        y = load(results, (row, columns), own & col_mask)
        if bias is not None:
            y += load(bias, (expert, columns), own & col_mask)
        total += load(weights, (tokens, choice), own) * y
    if residual is not None:
        total += load(residual, (tokens, columns), row_mask & col_mask)
    store(out, (tokens, columns), total, row_mask & col_mask)


def combine_experts(
    results: torch.Tensor,
    weights: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    tiles = tiling(*out.shape)
    chosen = (view(results), view(weights), view(rows), rows.shape[1])
    others = view(bias, 2), view(residual), view(out)
    launch(_combine_experts, tiles.grid, tiles, routes_of(Routing(offsets)), *chosen, *others)
