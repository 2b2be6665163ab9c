"""Combining the attention of the same queries over two disjoint sets of keys."""

import math
from typing import NamedTuple

import torch

from ..jit import Kernel
from ..paging import Heads, head_at, heads_of
from ..rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from ..simd import Ptr, Vec, exp, inline, load, load_ahead, log, maximum, store, store_ahead, where


class _Side(NamedTuple):
    out: Heads
    lse: Rows


class _Merge(NamedTuple):
    share: Share
    first: _Side
    second: _Side
    merged: _Side


@inline
def _weighted(side: _Side, token: int, head: int, i: int, weight: Vec) -> Vec:
    """A side without keys adds nothing, even if its output is NaN."""
    values = load_ahead(head_at(side.out, token, head) + i, WIDTH, side.out.size - i)
    return where(weight == 0.0, 0.0, values * weight)


@Kernel
def merge(a: _Merge, task: int, scratch: Ptr) -> None:
    size = a.merged.out.size
    for token in rows_for(a.share, task):
        for head in range(a.merged.out.heads):
            one = load(row_at(a.first.lse, token) + head, 1)
            other = load(row_at(a.second.lse, token) + head, 1)
            peak = maximum(one, other)
            shift = where(peak > -math.inf, peak, 0.0)
            one = exp(one - shift)
            other = exp(other - shift)
            inverse = where(one + other == 0.0, 0.0, 1.0 / (one + other))
            for i in range(0, size, WIDTH):
                y = _weighted(a.first, token, head, i, one * inverse) + _weighted(
                    a.second, token, head, i, other * inverse
                )
                store_ahead(head_at(a.merged.out, token, head) + i, y, size - i)
            store(row_at(a.merged.lse, token) + head, log(one + other) + shift)


def merge_attention(
    first: torch.Tensor,
    first_lse: torch.Tensor,
    second: torch.Tensor,
    second_lse: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    share = Share.of(len(out), out.shape[1] * out.shape[2])
    sides = (_Side(heads_of(x), rows_of(x_lse)) for x, x_lse in ((first, first_lse), (second, second_lse), (out, lse)))
    merge.launch(share.tasks, _Merge(share, *sides))
