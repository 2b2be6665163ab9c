"""Permutes the values within rows, for weights that were quantised in activation order (GPTQ's act-order)."""

from typing import NamedTuple

import torch

from ...formats import Routing
from .jit import Kernel
from .rows import Grid, Route, Rows, expert_of, per_expert_rows, row_at, rows_of, source_of, task_rows
from .simd import Ptr, load, store


class _Reorder(NamedTuple):
    grid: Grid
    width: int
    route: Route
    x: Rows
    orders: Rows
    out: Rows


@Kernel
def reorder_each_row(a: _Reorder, task: int, scratch: Ptr) -> None:
    for row in task_rows(a.grid, task):
        expert = expert_of(a.route, row)
        if expert < 0:
            continue
        x = row_at(a.x, source_of(a.route, row))
        order = row_at(a.orders, expert)
        out = row_at(a.out, row)
        for i in range(a.width):
            store(out + i, load(x + order[i], 1))


def reorder(x: torch.Tensor, order: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    grid = Grid.of(*out.shape)
    arguments = _Reorder(
        grid=grid,
        width=x.shape[1],
        route=Route.of(routing),
        x=rows_of(x),
        orders=per_expert_rows(order),
        out=rows_of(out),
    )
    reorder_each_row.launch(grid.tasks, arguments)
