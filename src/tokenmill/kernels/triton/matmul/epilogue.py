"""The matmul's epilogue: fused into its kernel, or run on the sums that torch or the splits of split-K have made."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats import Epilogue, Routing
from ..activation import activated, gated_factor
from ..runtime import (
    Routes,
    Tiling,
    View,
    count_of,
    launch,
    load,
    routed,
    routes_of,
    store,
    tile_of,
    tiling,
    varying,
    view,
)


class Output(NamedTuple):
    """The kernel's view of an `Epilogue`. Each scale is a number, times one for each expert if those are given."""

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


def output_of(epilogue: Epilogue, out: torch.Tensor) -> Output:
    scale, scales = _number_and_vector(epilogue.scale)
    residual_scale, residual_scales = _number_and_vector(epilogue.residual_scale)
    return Output(
        bias=view(epilogue.bias, 2),
        gate_bias=view(epilogue.gate_bias, 2),
        residual=view(epilogue.residual),
        scale=scale,
        scales=scales,
        residual_scale=residual_scale,
        residual_scales=residual_scales,
        out=view(out),
        ACTIVATION=tl.constexpr(epilogue.activation or ""),
        LAST=tl.constexpr(epilogue.last),
    )


def _number_and_vector(scale: torch.Tensor | float) -> tuple[float, View | None]:
    return (1.0, view(scale)) if isinstance(scale, torch.Tensor) else (scale, None)


@triton.jit
def apply_epilogue(
    output: Output,
    y: tl.tensor,
    gate: tl.tensor | None,
    expert: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    col_mask: tl.tensor,
) -> None:
    """Applies the epilogue to a tile of sums and stores it. `expert` is one number, or one for each row."""
    if output.bias is not None:
        y += load(output.bias, (expert, columns), col_mask)
    if gate is not None:
        if output.gate_bias is not None:
            gate += load(output.gate_bias, (expert, columns), col_mask)
        y = gated_factor(y, output.ACTIVATION) * activated(gate, output.ACTIVATION)
    elif not output.LAST:
        y = activated(y, output.ACTIVATION)
    y *= output.scale
    if output.scales is not None:
        y *= load(output.scales, (expert,), expert >= 0)
    if output.residual is not None:
        residual = output.residual_scale * load(output.residual, (rows, columns), row_mask & col_mask)
        if output.residual_scales is not None:
            residual *= load(output.residual_scales, (expert,), expert >= 0)
        y += residual
    if output.LAST:
        y = activated(y, output.ACTIVATION)
    store(output.out, (rows, columns), y, row_mask & col_mask)


@triton.jit
def _summed(parts: View, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, splits: tl.tensor) -> tl.tensor:
    total = load(parts, (0, rows, columns), mask)
    for split in range(1, count_of(splits)):
        total += load(parts, (split, rows, columns), mask)
    return total


@triton.jit
def _reduce_splits(
    tiles: Tiling, routes: Routes, parts: View, gate_parts: View | None, output: Output, splits: tl.tensor
) -> None:
    rows, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    _, experts, row_mask = routed(routes, rows, row_mask)
    y = _summed(parts, rows, columns, row_mask & col_mask, splits)
    if gate_parts is None:
        apply_epilogue(output, y, None, experts, rows, columns, row_mask, col_mask)
    else:
        gate = _summed(gate_parts, rows, columns, row_mask & col_mask, splits)
        apply_epilogue(output, y, gate, experts, rows, columns, row_mask, col_mask)


def reduce_splits(
    parts: torch.Tensor, gate_parts: torch.Tensor | None, output: Output, offsets: torch.Tensor | None
) -> None:
    """Sums the float32 `parts` [splits, rows, columns] of a split-K matmul in order, and applies the epilogue."""
    splits, rows, columns = parts.shape
    tiles = tiling(rows, columns)
    routes = routes_of(Routing(offsets))
    launch(_reduce_splits, tiles.grid, tiles, routes, view(parts), view(gate_parts), output, varying(splits))
