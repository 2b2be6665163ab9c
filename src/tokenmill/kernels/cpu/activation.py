"""Activation functions on vectors."""

import math
from collections.abc import Callable

from .simd import Vec, erfc, exp, maximum, primitive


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
def activate(x: Vec, name: str | None) -> Vec:
    return x if name is None else _FUNCTIONS[name](x)
