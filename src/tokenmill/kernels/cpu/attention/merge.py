"""Merges attention states (output and log-sum-exp) of the same queries over two disjoint sets of keys."""

import math
from typing import NamedTuple

import torch

from ..jit import Kernel
from ..paging import Heads, head_at, heads_of
from ..rows import WIDTH, Grid, Rows, row_at, rows_of, task_rows
from ..simd import (
    F32,
    Ptr,
    Vec,
    exp,
    inline,
    load,
    load_ahead,
    load_part,
    log,
    maximum,
    store_ahead,
    store_part,
    view,
    where,
)


class _State(NamedTuple):
    out: Heads
    lse: Rows


class _MergeArgs(NamedTuple):
    grid: Grid
    first: _State
    second: _State
    merged: _State


@inline
def _weighted(state: _State, token: int, head: int, i: int, weight: Vec) -> Vec:
    """Returns channels of a state's output times `weight`. A state without keys gives 0, even if it holds NaN."""
    values = load_ahead(head_at(state.out, token, head) + i, WIDTH, state.out.head_dim - i)
    return where(weight == 0.0, 0.0, values * weight)


@inline
def _merge_lse(a: _MergeArgs, token: int, weights: Ptr) -> None:
    """Merges the log-sum-exp of a token's heads, and writes the two states' weights [2, heads] to `weights`."""
    heads = a.merged.out.heads
    for head in range(0, heads, WIDTH):
        first = load_part(row_at(a.first.lse, token) + head, WIDTH, heads - head)
        second = load_part(row_at(a.second.lse, token) + head, WIDTH, heads - head)
        max_lse = maximum(first, second)
        shift = where(max_lse > -math.inf, max_lse, 0.0)
        first = exp(first - shift)
        second = exp(second - shift)
        inverse = where(first + second == 0.0, 0.0, 1.0 / (first + second))
        store_part(weights + head, first * inverse, heads - head)
        store_part(weights + heads + head, second * inverse, heads - head)
        store_part(row_at(a.merged.lse, token) + head, log(first + second) + shift, heads - head)


@Kernel
def merge(a: _MergeArgs, task: int, scratch: Ptr) -> None:
    heads = a.merged.out.heads
    head_dim = a.merged.out.head_dim
    weights = view(scratch, F32)
    for token in task_rows(a.grid, task):
        _merge_lse(a, token, weights)
        for head in range(heads):
            first_weight = load(weights + head, 1)
            second_weight = load(weights + heads + head, 1)
            for i in range(0, head_dim, WIDTH):
                y = _weighted(a.first, token, head, i, first_weight) + _weighted(
                    a.second, token, head, i, second_weight
                )
                store_ahead(head_at(a.merged.out, token, head) + i, y, head_dim - i)


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    grid = Grid.of(len(out), out.shape[1] * out.shape[2])
    arguments = _MergeArgs(
        grid=grid,
        first=_State(heads_of(first), rows_of(first_lse)),
        second=_State(heads_of(second), rows_of(second_lse)),
        merged=_State(heads_of(out), rows_of(lse)),
    )
    merge.launch(grid.tasks, arguments, 8 * out.shape[1])
