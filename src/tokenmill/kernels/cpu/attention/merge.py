"""Merges attention states (output and log-sum-exp) of the same queries over two disjoint sets of keys."""

import math
from typing import NamedTuple

import torch

from ..jit import Kernel
from ..paging import Heads, head_at, heads_of
from ..rows import WIDTH, Grid, Rows, row_at, rows_of, task_rows
from ..simd import Ptr, Vec, exp, inline, load, load_ahead, log, maximum, store, store_ahead, where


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


@Kernel
def merge(a: _MergeArgs, task: int, scratch: Ptr) -> None:
    head_dim = a.merged.out.head_dim
    for token in task_rows(a.grid, task):
        for head in range(a.merged.out.heads):
            first_weight = load(row_at(a.first.lse, token) + head, 1)
            second_weight = load(row_at(a.second.lse, token) + head, 1)
            max_lse = maximum(first_weight, second_weight)
            shift = where(max_lse > -math.inf, max_lse, 0.0)
            first_weight = exp(first_weight - shift)
            second_weight = exp(second_weight - shift)
            inverse = where(first_weight + second_weight == 0.0, 0.0, 1.0 / (first_weight + second_weight))
            for i in range(0, head_dim, WIDTH):
                y = _weighted(a.first, token, head, i, first_weight * inverse)
                y += _weighted(a.second, token, head, i, second_weight * inverse)
                store_ahead(head_at(a.merged.out, token, head) + i, y, head_dim - i)
            store(row_at(a.merged.lse, token) + head, log(first_weight + second_weight) + shift)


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
    merge.launch(grid.tasks, arguments)
