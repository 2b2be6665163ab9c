"""What becomes of a product's sums: in the product's own kernel, or after torch or several splits have made them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats import Epilogue, Routing
from ..activation import activated
from ..runtime import Routes, Tiling, View, launch, load, routed, routes_of, store, tile_of, tiling, view


class Finish(NamedTuple):
    """As `Epilogue`. Each of its scales is a number, times one for each expert if there are such."""

    bias: View | None
    gate_bias: View | None
    residual: View | None
    scale: float
    scales: View | None
    residual_scale: float
    residual_scales: View | None
    out: View
    ACTIVATION: Any
    LAST: Any


def finish_of(epilogue: Epilogue, out: torch.Tensor) -> Finish:
    bias, gate_bias, activation, last, residual, *factors = epilogue
    scales, residual_scales = ((1.0, view(x)) if isinstance(x, torch.Tensor) else (x, None) for x in factors)
    terms = (view(bias, 2), view(gate_bias, 2), view(residual))
    constants = (activation or "", last)
    return Finish(*terms, *scales, *residual_scales, view(out), *map(tl.constexpr, constants))


@triton.jit
def write_results(
    finish: Finish,
    y: tl.tensor,
    gate: tl.tensor | None,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    held: tl.tensor,
    inside: tl.tensor,
) -> None:
    """`expert` is one number, or one for each row."""
    if finish.bias is not None:
        y += load(finish.bias, (expert, columns), inside)
    if gate is not None:
        if finish.gate_bias is not None:
            gate += load(finish.gate_bias, (expert, columns), inside)
        y *= activated(gate, finish.ACTIVATION)
    elif not finish.LAST:
        y = activated(y, finish.ACTIVATION)
    y *= finish.scale
    if finish.scales is not None:
        y *= load(finish.scales, (expert,), expert >= 0)
    if finish.residual is not None:
        residual = finish.residual_scale * load(finish.residual, (rows, columns), held & inside)
        if finish.residual_scales is not None:
            residual *= load(finish.residual_scales, (expert,), expert >= 0)
        y += residual
    if finish.LAST:
        y = activated(y, finish.ACTIVATION)
    store(finish.out, (rows, columns), y, held & inside)


@triton.jit
def _summed(parts: View, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    total = load(parts, (0, rows, columns), mask)
    for split in tl.static_range(1, SPLITS):
        total += load(parts, (split, rows, columns), mask)
    return total


@triton.jit
def _finish_product(
    tiles: Tiling, routes: Routes, parts: View, gate_parts: View | None, finish: Finish, SPLITS: tl.constexpr
) -> None:
    rows, columns, held, inside = tile_of(tiles, tl.program_id(0))
    _, experts, held = routed(routes, rows, held)
    y = _summed(parts, rows, columns, held & inside, SPLITS)
    if gate_parts is None:
        write_results(finish, y, None, experts, rows, columns, held, inside)
    else:
        gate = _summed(gate_parts, rows, columns, held & inside, SPLITS)
        write_results(finish, y, gate, experts, rows, columns, held, inside)


def finish_product(
    parts: torch.Tensor, gate_parts: torch.Tensor | None, finish: Finish, offsets: torch.Tensor | None
) -> None:
    """The parts are float32 [splits, rows, columns]."""
    splits, rows, columns = parts.shape
    tiles = tiling(rows, columns)
    routes = routes_of(Routing(offsets))
    launch(_finish_product, tiles.grid, tiles, routes, view(parts), view(gate_parts), finish, splits)
