"""Activation functions and gated activations (SwiGLU, GeGLU), on vectors and on tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ...formats import Routing
from ...formats.options import SWIGLU_LIMIT
from .jit import Kernel
from .rows import Grid, Route, Rows, expert_of, per_expert_rows, row_at, rows_of, sweep_lanes, task_rows
from .simd import (
    Ptr,
    Vec,
    absolute,
    exp,
    fma,
    inline,
    load,
    load_ahead,
    load_part,
    maximum,
    minimum,
    normal_tail,
    polynomial,
    primitive,
    store_ahead,
    tanh,
)


@primitive
def _times_sigmoid(x: Vec, argument: Vec) -> Vec:
    return x / (1.0 + exp(-argument))


def _gelu(x: Vec) -> Vec:
    distance = minimum(absolute(x), 9.0)
    return fma(-distance, normal_tail(distance), maximum(0.0, x))


def _quick_gelu(x: Vec) -> Vec:
    return _times_sigmoid(x, 1.702 * x)


def _softplus(x: Vec) -> Vec:
    """Returns log(1 + exp(x)), by log(1 + t) = 2 atanh(t / (2 + t)), whose series keeps the digits of a small t."""
    t = exp(-absolute(x))
    s = t / (2.0 + t)
    return fma(s, polynomial(s * s, *(2 / n for n in range(15, 0, -2))), maximum(0.0, x))


_FUNCTIONS: dict[str, Callable[[Vec], Vec]] = {
    "relu": lambda x: maximum(0.0, x),
    "relu2": lambda x: maximum(0.0, x) * maximum(0.0, x),
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: _times_sigmoid(x, math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)),
    "quick_gelu": _quick_gelu,
    "swiglu_oai": lambda x: _quick_gelu(minimum(SWIGLU_LIMIT, x)),
    "sigmoid": lambda x: 1.0 / (1.0 + exp(-x)),
    "softplus": _softplus,
    "tanh": tanh,
    "hardtanh": lambda x: minimum(1.0, maximum(-1.0, x)),
}


@primitive
def activated(x: Vec, name: str | None) -> Vec:
    return x if name is None else _FUNCTIONS[name](x)


@primitive
def gated_factor(up: Vec, name: str | None) -> Vec:
    """Returns what the activation `name` of a gate multiplies."""
    return maximum(-SWIGLU_LIMIT, minimum(SWIGLU_LIMIT, up)) + 1.0 if name == "swiglu_oai" else up


class _Biased(NamedTuple):
    x: Rows
    bias: Rows | None
    single: bool = False  # one value stands for the whole row


class _Activate(NamedTuple):
    grid: Grid
    width: int
    route: Route
    input: _Biased
    activation: str | None
    slope: float | None
    times: _Biased | None
    out: Rows


@inline
def _read(part: _Biased, row: int, expert: int, i: int, count: int) -> Vec:
    x = load(row_at(part.x, row), 1) if part.single else load_ahead(row_at(part.x, row) + i, sweep_lanes(), count)
    return x if part.bias is None else x + load_part(row_at(part.bias, expert) + i, sweep_lanes(), count)


@Kernel
def activate_rows(a: _Activate, task: int, scratch: Ptr) -> None:
    for row in task_rows(a.grid, task):
        expert = expert_of(a.route, row)
        for i in range(0, a.width if expert >= 0 else 0, sweep_lanes()):
            x = _read(a.input, row, expert, i, a.width - i)
            y = activated(x, a.activation) if a.slope is None else _times_sigmoid(x, x * a.slope)
            if a.times is not None:
                y *= gated_factor(_read(a.times, row, expert, i, a.width - i), a.activation)
            store_ahead(row_at(a.out, row) + i, y, a.width - i)


def activate(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    slope: float | None,
    times: torch.Tensor | None,
    times_bias: torch.Tensor | None,
    routing: Routing,
    out: torch.Tensor,
) -> None:
    grid = Grid.of(*x.shape)
    first = _Biased(rows_of(x), per_expert_rows(bias))
    second = None
    if times is not None:
        second = _Biased(x=rows_of(times), bias=per_expert_rows(times_bias), single=times.shape[1] < x.shape[1])
    arguments = _Activate(
        grid=grid,
        width=x.shape[1],
        route=Route.of(routing),
        input=first,
        activation=activation,
        slope=slope,
        times=second,
        out=rows_of(out),
    )
    activate_rows.launch(grid.tasks, arguments)
