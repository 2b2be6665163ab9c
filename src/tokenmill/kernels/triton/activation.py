"""Activation functions and gated activations (SwiGLU, GeGLU)."""

import torch
import triton
import triton.language as tl

from ...formats import Routing
from ...formats.options import SWIGLU_LIMIT
from .runtime import Routes, Tiling, View, launch, load, routed, routes_of, store, tile_of, tiling, view

_LIMIT = tl.constexpr(SWIGLU_LIMIT)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Returns tanh(x), by its Taylor series near zero, where the form with `exp` would cancel."""
    square = x * x
    return tl.where(square > 0.01, 1 - 2 / (tl.exp(2 * x) + 1), x * (1 - square * (1 / 3 - square * (2 / 15))))


@triton.jit
def activated(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif NAME == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif NAME == "silu":
        x *= sigmoid(x)
    elif NAME == "gelu":
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    elif NAME == "gelu_tanh":
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "quick_gelu":
        x *= sigmoid(1.702 * x)
    elif NAME == "swiglu_oai":
        x = tl.where(x > _LIMIT, _LIMIT, x)
        x *= sigmoid(1.702 * x)
    elif NAME == "sigmoid":
        x = sigmoid(x)
    elif NAME == "softplus":
        small = tl.exp(-tl.abs(x))
        series = small * (1 - small * (1 / 2 - small * (1 / 3)))
        x = tl.where(x < 0, 0.0, x) + tl.where(small > 0.01, tl.log(1 + small), series)
    elif NAME == "tanh":
        x = tanh(x)
    elif NAME == "hardtanh":
        x = tl.where(x > 1, 1.0, tl.where(x < -1, -1.0, x))
    else:
        tl.static_assert(NAME == "")
    return x


@triton.jit
def gated_factor(up: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Returns what the activation `NAME` of a gate multiplies."""
    if NAME == "swiglu_oai":
        up = tl.where(up > _LIMIT, _LIMIT, tl.where(up < -_LIMIT, -_LIMIT, up)) + 1
    return up


@triton.jit
def _activate(
    tiles: Tiling,
    routes: Routes,
    x: View,
    bias: View | None,
    slope: tl.tensor | None,
    times: View | None,
    times_bias: View | None,
    out: View,
    NAME: tl.constexpr,
) -> None:
    rows, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    _, experts, row_mask = routed(routes, rows, row_mask)
    mask = row_mask & col_mask
    y = load(x, (rows, columns), mask)
    if bias is not None:
        y += load(bias, (experts, columns), mask)
    y = activated(y, NAME) if slope is None else y * sigmoid(slope * y)
    if times is not None:
        factor = load(times, (rows, columns), mask)
        if times_bias is not None:
            factor += load(times_bias, (experts, columns), mask)
        y *= gated_factor(factor, NAME)
    store(out, (rows, columns), y, mask)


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
    tiles = tiling(*out.shape)
    tensors = (view(x), view(bias, 2), slope, view(times), view(times_bias, 2), view(out))
    launch(_activate, tiles.grid, tiles, routes_of(routing), *tensors, activation or "")
