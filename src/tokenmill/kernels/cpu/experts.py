"""Routing tokens to experts, and gathering their results. The products between are `product`'s."""

import math
from typing import NamedTuple

import torch

from ...formats import Routing
from ...runtime.memory import round_up
from .jit import Kernel
from .rows import (
    WIDTH,
    Route,
    Rows,
    Share,
    expert_of,
    first_index,
    peak_of,
    row_at,
    rows_for,
    rows_of,
    table_of,
    upcoming_row,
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


class _Choice(NamedTuple):
    share: Share
    expert_count: int
    padded: int
    logits: Rows
    sigmoid: bool
    mask: Rows | None
    bias: Buffer | None
    groups: int
    best_groups: int
    top_k: int
    normalize: str | None
    scale: float
    weights: Rows
    experts: Rows


@inline
def _score(a: _Choice, token: int, scores: Ptr, ranks: Ptr) -> Vec:
    """Fills both arrays, and returns the sum of the scores."""
    logits = row_at(a.logits, token)
    total = full(0, F32, WIDTH)
    peak = full(0, F32, 1) if a.sigmoid else peak_of(logits, a.expert_count)
    for i in range(0, a.expert_count, WIDTH):
        z = load_part(logits + i, WIDTH, a.expert_count - i, -math.inf)
        p = 1.0 / (1.0 + exp(-z)) if a.sigmoid else exp(z - peak)
        store(scores + i, p)
        total += p
    divisor = full(1, F32, 1) if a.sigmoid else sum_lanes(total)
    kept = full(0, F32, WIDTH)
    for i in range(0, a.expert_count, WIDTH):
        p = load_part(scores + i, WIDTH, a.expert_count - i) / divisor
        if a.mask is not None:
            p *= load_part(row_at(a.mask, token) + i, WIDTH, a.expert_count - i)
        store(scores + i, p)
        store(
            ranks + i, maximum(p if a.bias is None else p + load_part(a.bias + i, WIDTH, a.expert_count - i), _LOWEST)
        )
        kept += p
    return sum_lanes(kept)


@inline
def _take_best(ranks: Ptr, count: int) -> int:
    best = first_index(ranks, peak_of(ranks, count))
    ranks[best] = -math.inf
    return best


@inline
def _drop_groups(a: _Choice, ranks: Ptr, group_ranks: Ptr) -> None:
    size = a.expert_count // a.groups
    for group in range(a.groups):
        members = ranks + group * size
        peak = peak_of(members, size)
        store(group_ranks + group, peak)
        if a.bias is not None and size > 1:
            best = _take_best(members, size)
            store(group_ranks + group, maximum(peak + peak_of(members, size), _LOWEST))
            store(members + best, peak)
    for _ in range(a.best_groups):
        _take_best(group_ranks, a.groups)
    for group in range(a.groups):
        if group_ranks[group] > -math.inf:
            for i in range(group * size, (group + 1) * size):
                ranks[i] = -math.inf


@Kernel
def choose_experts(a: _Choice, task: int, scratch: Ptr) -> None:
    scores = view(scratch, F32)
    ranks = scores + a.padded
    for token in rows_for(a.share, task):
        everything = _score(a, token, scores, ranks)
        chosen = full(0, F32, 1)
        if a.best_groups < a.groups:
            _drop_groups(a, ranks, ranks + a.padded)
        experts = row_at(a.experts, token)
        weights = row_at(a.weights, token)
        for choice in range(a.top_k):
            experts[choice] = _take_best(ranks, a.expert_count)
            chosen += scores[experts[choice]]
        total = full(1, F32, 1) if a.normalize is None else chosen if a.normalize == "chosen" else everything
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
    scale: float,
    weights: torch.Tensor,
    experts: torch.Tensor,
) -> None:
    tokens, count = logits.shape
    top_k = experts.shape[1]
    share = Share.of(tokens, count * top_k)
    padded = round_up(count, WIDTH) + WIDTH
    arguments = _Choice(
        share,
        count,
        padded,
        rows_of(logits),
        sigmoid,
        rows_of(mask),
        bias,
        groups,
        best_groups,
        top_k,
        normalize,
        scale,
        rows_of(weights),
        rows_of(experts),
    )
    choose_experts.launch(share.tasks, arguments, 3 * 4 * padded)


class _Sort(NamedTuple):
    token_count: int
    top_k: int
    expert_count: int
    experts: Rows
    tokens: Buffer
    rows: Rows
    offsets: Buffer


@Kernel
def counting_sort(a: _Sort, task: int, scratch: Ptr) -> None:
    cursors = view(scratch, I64)
    for expert in range(a.expert_count):
        cursors[expert] = 0
    for token in range(a.token_count):
        for choice in range(a.top_k):
            cursors[row_at(a.experts, token)[choice]] += 1
    a.offsets[0] = 0
    for expert in range(a.expert_count):
        a.offsets[expert + 1] = a.offsets[expert] + cursors[expert]
        cursors[expert] = a.offsets[expert]
    for token in range(a.token_count):
        for choice in range(a.top_k):
            expert = row_at(a.experts, token)[choice]
            a.tokens[cursors[expert]] = token
            row_at(a.rows, token)[choice] = cursors[expert]
            cursors[expert] += 1


def sort_by_expert(experts: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor) -> None:
    token_count, top_k = experts.shape
    count = len(offsets) - 1
    counting_sort.launch(
        1, _Sort(token_count, top_k, count, rows_of(experts), tokens, rows_of(rows), offsets), 8 * count
    )


class _Combine(NamedTuple):
    share: Share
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
    """Sums in order of choice, so a token's result does not depend on where its rows were sorted to."""
    experts = view(scratch, I64)
    for token in rows_for(a.share, task):
        rows = row_at(a.rows, token)
        weights = row_at(a.weights, token)
        next_rows = row_at(a.rows, upcoming_row(a.share, token))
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
    share = Share.of(tokens, width * top_k)
    terms = (rows_of(results), rows_of(weights), rows_of(rows))
    extras = Route.of(Routing(offsets)), table_of(bias), rows_of(residual)
    weighted_sum.launch(share.tasks, _Combine(share, width, top_k, *terms, *extras, rows_of(out)), 8 * top_k)
