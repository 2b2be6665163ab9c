"""Activation functions, on vectors and on tensors."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from .runtime import Kernel
from .simd import Ptr, Vec, erfc, exp, load_part, maximum, primitive, store_part


@primitive
def _times_sigmoid(x: Vec, argument: Vec) -> Vec:
    return x / (1.0 + exp(-argument))


_FUNCTIONS: dict[str, Callable[[Vec], Vec]] = {
    "relu": lambda x: maximum(0.0, x),
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": lambda x: 0.5 * x * erfc(x * -math.sqrt(0.5)),
    "gelu_tanh": lambda x: _times_sigmoid(x, math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)),
    "quick_gelu": lambda x: _times_sigmoid(x, 1.702 * x),
}


@primitive
def activated(x: Vec, name: str | None) -> Vec:
    return x if name is None else _FUNCTIONS[name](x)


class _Activate(NamedTuple):
    share: Share
    width: int
    x: Rows
    activation: str
    slope: float | None
    times: Rows | None
    out: Rows


@Kernel
def activate_rows(a: _Activate, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        for i in range(0, a.width, WIDTH):
            x = load_part(row_at(a.x, row) + i, WIDTH, a.width - i)
            y = activated(x, a.activation) if a.slope is None else _times_sigmoid(x, x * a.slope)
            if a.times is not None:
                y *= load_part(row_at(a.times, row) + i, WIDTH, a.width - i)
            store_part(row_at(a.out, row) + i, y, a.width - i)


def activate(
    x: torch.Tensor, activation: str, slope: float | None, times: torch.Tensor | None, out: torch.Tensor
) -> None:
    share = Share.of(*x.shape)
    activate_rows.launch(
        share.tasks, _Activate(share, x.shape[1], rows_of(x), activation, slope, rows_of(times), rows_of(out))
    )
