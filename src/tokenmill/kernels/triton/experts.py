"""Routing tokens to experts, and gathering their results."""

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
    fetch,
    launch,
    load,
    power_of_two,
    routed,
    routes_of,
    store,
    tile_of,
    tiling,
    view,
)

_NEVER = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_CHOICES = tl.constexpr(1024)  # sorted at a time


class _Rule(NamedTuple):
    """In a tile, each group of experts is padded to a power of two."""

    size: int  # of a group
    groups: int
    best_groups: int
    top_k: int
    scale: float
    SIZE: Any
    TOP_K: Any
    GROUPED: Any
    SIGMOID: Any
    NORMALIZE: Any


@triton.jit
def _best(ranks: tl.tensor, left: tl.tensor, AXIS: tl.constexpr, places: tl.tensor) -> tl.tensor:
    """Marks the best of those that are `left`. Among equal ones the first wins."""
    ranks = tl.where(left, ranks, _NEVER)
    equal = left & (ranks == tl.max(ranks, AXIS, keep_dims=True))
    return places == tl.min(tl.where(equal, places, ranks.shape[AXIS]), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(ranks: tl.tensor, exists: tl.tensor, rule: _Rule, BY_TWO: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = ranks.shape[0]
    GROUPS: tl.constexpr = ranks.shape[1] // rule.SIZE
    members = tl.reshape(tl.where(exists, ranks, _NEVER), (HEIGHT, GROUPS, rule.SIZE))
    group_ranks = tl.max(members, 2)
    if BY_TWO and rule.SIZE > 1:
        best = _best(members, members > _NEVER, 2, tl.arange(0, rule.SIZE)[None, None, :])
        group_ranks += tl.max(tl.where(best, _NEVER, members), 2)
    groups = tl.arange(0, GROUPS)[None, :]
    taken = tl.zeros((HEIGHT, GROUPS), tl.int1)
    for _ in range(rule.best_groups):
        taken |= _best(group_ranks, ~taken & (groups < rule.groups), 1, groups)
    return exists & tl.reshape(tl.broadcast_to(taken[:, :, None], members.shape), ranks.shape)


@triton.jit
def _route(
    tiles: Tiling, logits: View, mask: View | None, bias: View | None, rule: _Rule, weights: View, experts: View
) -> None:
    tokens, _, held, _ = tile_of(tiles, tl.program_id(0))
    places = tl.arange(0, tiles.WIDTH)[None, :]
    expert = places // rule.SIZE * rule.size + places % rule.SIZE
    exists = (places // rule.SIZE < rule.groups) & (places % rule.SIZE < rule.size)
    scores = tl.where(exists, load(logits, (tokens, expert), held & exists), _NEVER)
    if rule.SIGMOID:
        scores = logistic(scores)
    else:
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    if mask is not None:
        scores *= load(mask, (tokens, expert), held & exists)
    ranks = scores if bias is None else scores + load(bias, (expert,), exists)
    ranks = tl.where(ranks > _LOWEST, ranks, _LOWEST)  # NaN too

    left = (
        _in_best_groups(ranks, exists, rule, bias is not None) if rule.GROUPED else tl.broadcast_to(exists, ranks.shape)
    )
    choices = tl.arange(0, rule.TOP_K)[None, :]
    picked = tl.zeros((tiles.HEIGHT, rule.TOP_K), tl.float32)
    for choice in range(rule.top_k):
        best = _best(ranks, left, 1, places)
        store(experts, (tokens, choice), tl.sum(tl.where(best, expert, 0), 1, keep_dims=True), held)
        picked = tl.where(choices == choice, tl.sum(tl.where(best, scores, 0.0), 1, keep_dims=True), picked)
        left &= ~best
    if rule.NORMALIZE != "":
        total = tl.sum(picked if rule.NORMALIZE == "chosen" else scores, 1, keep_dims=True)
        picked = tl.where(total == 0, 0.0, picked / total)
    store(weights, (tokens, choices), picked * rule.scale, held & (choices < rule.top_k))


def route(
    logits: torch.Tensor,
    sigmoid: bool,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    groups: int,
    best_groups: int,
    normalize: str | None,
    scale: float,
    weights: torch.Tensor,
    experts: torch.Tensor,
) -> None:
    tokens, top_k = experts.shape
    size = logits.shape[1] // groups
    constants = power_of_two(size), power_of_two(top_k), best_groups < groups, sigmoid, normalize or ""
    rule = _Rule(size, groups, best_groups, top_k, scale, *map(tl.constexpr, constants))
    tiles = tiling(tokens, groups * power_of_two(size), whole_rows=True, values=512)
    tensors = view(logits), view(mask), view(bias), rule, view(weights), view(experts)
    launch(_route, tiles.grid, tiles, *tensors, warps=tiles.warps)


@triton.jit
def _sort_by_expert(
    experts: View, choices: tl.tensor, top_k: tl.tensor, tokens: View, rows: View, offsets: View
) -> None:
    """Each program places one expert's choices, after those of all lower experts. The last has none."""
    own = tl.program_id(0)
    row = 0
    for first in range(0, choices, _CHOICES):
        each = first + tl.arange(0, _CHOICES)
        lower = (each < choices) & (fetch(experts, (each // top_k, each % top_k), each < choices) < own)
        row += tl.sum(lower.to(tl.int32))
    tl.store(offsets.pointer + own, row)
    for first in range(0, choices, _CHOICES):
        each = first + tl.arange(0, _CHOICES)
        token = each // top_k
        choice = each % top_k
        chosen = (each < choices) & (fetch(experts, (token, choice), each < choices) == own)
        places = row + tl.cumsum(chosen.to(tl.int32), 0) - 1
        store(tokens, (places,), token, chosen)
        store(rows, (token, choice), places, chosen)
        row += tl.sum(chosen.to(tl.int32))


def sort_by_expert(experts: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> None:
    results = view(tokens), view(rows), view(offsets)
    launch(_sort_by_expert, (offsets.shape[0],), view(experts), experts.numel(), experts.shape[1], *results)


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
    tokens, columns, held, inside = tile_of(tiles, tl.program_id(0))
    total = tl.zeros((tiles.HEIGHT, tiles.WIDTH), tl.float32)
    for choice in range(top_k):
        row, expert, own = routed(routes, fetch(rows, (tokens, choice), held), held)
        y = load(results, (row, columns), own & inside)
        if bias is not None:
            y += load(bias, (expert, columns), own & inside)
        total += load(weights, (tokens, choice), own) * y
    if residual is not None:
        total += load(residual, (tokens, columns), held & inside)
    store(out, (tokens, columns), total, held & inside)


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
