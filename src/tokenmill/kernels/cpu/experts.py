"""Mixture of experts (MoE): the top-k router, the sort by expert and the combine. The grouped GEMM is in `matmul`."""

import math
from typing import NamedTuple

import torch

from ...formats import Routing
from ...runtime.memory import round_up
from .jit import Kernel
from .rows import (
    WIDTH,
    Grid,
    Route,
    Rows,
    expert_of,
    first_index,
    per_expert_rows,
    row_at,
    row_max,
    row_to_prefetch,
    rows_of,
    task_rows,
)
from .simd import (
    F32,
    I64,
    Buffer,
    Ptr,
    Vec,
    exp,
    fma,
    full,
    inline,
    load_ahead,
    load_part,
    maximum,
    prefetch,
    store,
    store_ahead,
    sum_lanes,
    view,
    where,
)

_LOWEST = torch.finfo(torch.float32).min  # the rank of NaN; -inf marks what cannot be chosen


class _Router(NamedTuple):
    grid: Grid
    num_experts: int
    padded: int
    logits: Rows
    sigmoid: bool
    mask: Rows | None
    bias: Buffer | None
    groups: int
    topk_groups: int
    top_k: int
    normalize: str | None
    eps: float
    scale: float
    weights: Rows
    experts: Rows


@inline
def _score(a: _Router, token: int, scores: Ptr, ranks: Ptr) -> Vec:
    """Fills a token's routing `scores`, and the biased `ranks` that choose experts. Returns the sum of the scores."""
    logits = row_at(a.logits, token)
    total = full(0, F32, WIDTH)
    max_logit = full(0, F32, 1) if a.sigmoid else row_max(logits, a.num_experts)
    for i in range(0, a.num_experts, WIDTH):
        z = load_part(logits + i, WIDTH, a.num_experts - i, -math.inf)
        p = 1.0 / (1.0 + exp(-z)) if a.sigmoid else exp(z - max_logit)
        store(scores + i, p)
        total += p
    divisor = full(1, F32, 1) if a.sigmoid else sum_lanes(total)
    kept = full(0, F32, WIDTH)
    for i in range(0, a.num_experts, WIDTH):
        p = load_part(scores + i, WIDTH, a.num_experts - i) / divisor
        if a.mask is not None:
            p *= load_part(row_at(a.mask, token) + i, WIDTH, a.num_experts - i)
        store(scores + i, p)
        store(ranks + i, maximum(p if a.bias is None else p + load_part(a.bias + i, WIDTH, a.num_experts - i), _LOWEST))
        kept += p
    return sum_lanes(kept)


@inline
def _take_best(ranks: Ptr, count: int) -> int:
    """Returns the index of the highest rank, and marks it as taken."""
    best = first_index(ranks, row_max(ranks, count))
    ranks[best] = -math.inf
    return best


@inline
def _drop_groups(a: _Router, ranks: Ptr, group_ranks: Ptr) -> None:
    """Masks the experts outside the best groups, as in DeepSeek's group-limited routing."""
    group_size = a.num_experts // a.groups
    for group in range(a.groups):
        members = ranks + group * group_size
        group_max = row_max(members, group_size)
        store(group_ranks + group, group_max)
        if a.bias is not None and group_size > 1:
            best = _take_best(members, group_size)
            store(group_ranks + group, maximum(group_max + row_max(members, group_size), _LOWEST))
            store(members + best, group_max)
    for _ in range(a.topk_groups):
        _take_best(group_ranks, a.groups)
    for group in range(a.groups):
        if group_ranks[group] > -math.inf:
            for i in range(group * group_size, (group + 1) * group_size):
                ranks[i] = -math.inf


@Kernel
def choose_experts(a: _Router, task: int, scratch: Ptr) -> None:
    scores = view(scratch, F32)
    ranks = scores + a.padded
    for token in task_rows(a.grid, task):
        score_sum = _score(a, token, scores, ranks)
        top_k_sum = full(0, F32, 1)
        if a.topk_groups < a.groups:
            _drop_groups(a, ranks, ranks + a.padded)
        experts = row_at(a.experts, token)
        weights = row_at(a.weights, token)
        for choice in range(a.top_k):
            experts[choice] = _take_best(ranks, a.num_experts)
            top_k_sum += scores[experts[choice]]
        total = full(1, F32, 1) if a.normalize is None else top_k_sum if a.normalize == "chosen" else score_sum
        total += a.eps
        for choice in range(a.top_k):
            store(weights + choice, where(total == 0.0, 0.0, scores[experts[choice]] / total) * a.scale)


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
    tokens, num_experts = logits.shape
    top_k = experts.shape[1]
    grid = Grid.of(tokens, num_experts * top_k)
    padded = round_up(num_experts, WIDTH) + WIDTH
    arguments = _Router(
        grid=grid,
        num_experts=num_experts,
        padded=padded,
        logits=rows_of(logits),
        sigmoid=sigmoid,
        mask=rows_of(mask),
        bias=bias,
        groups=groups,
        topk_groups=best_groups,
        top_k=top_k,
        normalize=normalize,
        eps=eps,
        scale=scale,
        weights=rows_of(weights),
        experts=rows_of(experts),
    )
    choose_experts.launch(grid.tasks, arguments, 3 * 4 * padded)


class _Sort(NamedTuple):
    num_tokens: int
    top_k: int
    num_experts: int
    experts: Rows
    tokens: Buffer
    rows: Rows
    offsets: Buffer


@Kernel
def counting_sort(a: _Sort, task: int, scratch: Ptr) -> None:
    cursors = view(scratch, I64)
    for expert in range(a.num_experts):
        cursors[expert] = 0
    for token in range(a.num_tokens):
        for choice in range(a.top_k):
            cursors[row_at(a.experts, token)[choice]] += 1
    a.offsets[0] = 0
    for expert in range(a.num_experts):
        a.offsets[expert + 1] = a.offsets[expert] + cursors[expert]
        cursors[expert] = a.offsets[expert]
    for token in range(a.num_tokens):
        for choice in range(a.top_k):
            expert = row_at(a.experts, token)[choice]
            a.tokens[cursors[expert]] = token
            row_at(a.rows, token)[choice] = cursors[expert]
            cursors[expert] += 1


def sort_by_expert(experts: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> None:
    num_tokens, top_k = experts.shape
    num_experts = len(offsets) - 1
    arguments = _Sort(
        num_tokens=num_tokens,
        top_k=top_k,
        num_experts=num_experts,
        experts=rows_of(experts),
        tokens=tokens,
        rows=rows_of(rows),
        offsets=offsets,
    )
    counting_sort.launch(1, arguments, 8 * num_experts)


class _Combine(NamedTuple):
    grid: Grid
    width: int
    top_k: int
    results: Rows
    weights: Rows
    rows: Rows
    route: Route
    bias: Rows | None
    residual: Rows | None
    out: Rows


@Kernel
def weighted_sum(a: _Combine, task: int, scratch: Ptr) -> None:
    """Sums each token's expert outputs in order of choice, so that where its rows were sorted to changes no bit."""
    experts = view(scratch, I64)
    for token in task_rows(a.grid, task):
        rows = row_at(a.rows, token)
        weights = row_at(a.weights, token)
        next_rows = row_at(a.rows, row_to_prefetch(a.grid, token))
        for choice in range(a.top_k):
            experts[choice] = expert_of(a.route, rows[choice])
        for i in range(0, a.width, 2 * WIDTH):
            total = full(0, F32, 2 * WIDTH)
            left = a.width - i
            for choice in range(a.top_k):
                if a.route.offsets is None or experts[choice] >= 0:
                    prefetch(row_at(a.results, next_rows[choice]) + i, 2 * WIDTH)
                    values = load_part(row_at(a.results, rows[choice]) + i, 2 * WIDTH, left)
                    if a.bias is not None:
                        values += load_part(row_at(a.bias, experts[choice]) + i, 2 * WIDTH, left)
                    total = fma(values, weights[choice], total)
            if a.residual is not None:
                total += load_ahead(row_at(a.residual, token) + i, 2 * WIDTH, left)
            store_ahead(row_at(a.out, token) + i, total, left)


def combine_experts(
    results: torch.Tensor,
    weights: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    tokens, width = out.shape
    top_k = rows.shape[1]
    grid = Grid.of(tokens, width * top_k)
    arguments = _Combine(
        grid=grid,
        width=width,
        top_k=top_k,
        results=rows_of(results),
        weights=rows_of(weights),
        rows=rows_of(rows),
        route=Route.of(Routing(offsets)),
        bias=per_expert_rows(bias),
        residual=rows_of(residual),
        out=rows_of(out),
    )
    weighted_sum.launch(grid.tasks, arguments, 8 * top_k)
