"""Permuting the values within rows."""

from typing import NamedTuple

import torch

from ...formats import Routing
from .jit import Kernel
from .rows import Route, Rows, Share, expert_of, row_at, rows_for, rows_of, source_of, table_of
from .simd import Ptr, load, store


class _Reorder(NamedTuple):
    share: Share
    width: int
    route: Route
    x: Rows
    orders: Rows
    out: Rows


@Kernel
def reorder_each_row(a: _Reorder, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        expert = expert_of(a.route, row)
        if expert < 0:
            continue
        x = row_at(a.x, source_of(a.route, row))
        order = row_at(a.orders, expert)
        out = row_at(a.out, row)
        for i in range(a.width):
            store(out + i, load(x + order[i], 1))


def reorder(x: torch.Tensor, order: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    share = Share.of(*out.shape)
    arguments = _Reorder(share, x.shape[1], Route.of(routing), rows_of(x), table_of(order), rows_of(out))
    reorder_each_row.launch(share.tasks, arguments)
