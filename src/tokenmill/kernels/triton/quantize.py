"""Quantisation, in the float32 arithmetic by which the reference defines the codes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import QuantizedRows, Routing
from .runtime import Routes, Tiling, View, launch, load, power_of_two, routed, routes_of, store, tile_of, tiling, view

_WHOLE = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction
_TINY = tl.constexpr(1e-35)  # a scale below this may have no finite inverse


@triton.jit
def _along(x: tl.tensor, AXIS: tl.constexpr, PEAK: tl.constexpr) -> tl.tensor:
    return tl.max(x, AXIS, keep_dims=True) if PEAK else tl.sum(x, AXIS, keep_dims=True)


@triton.jit
def _over_groups(x: tl.tensor, GROUP: tl.constexpr, PEAK: tl.constexpr) -> tl.tensor:
    """Replaces each value of a tile by the sum of its group or, if PEAK, by the largest. Those are not negative."""
    HEIGHT: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    if GROUP >= WIDTH:
        result = tl.broadcast_to(_along(x, 1, PEAK), (HEIGHT, WIDTH))
    elif WIDTH % GROUP == 0:
        groups = tl.reshape(x, (HEIGHT, WIDTH // GROUP, GROUP))
        result = tl.reshape(tl.broadcast_to(_along(groups, 2, PEAK), groups.shape), (HEIGHT, WIDTH))
    else:
        result = x
        for group in range((WIDTH + GROUP - 1) // GROUP):
            own = tl.arange(0, WIDTH)[None, :] // GROUP == group
            result = tl.where(own, _along(tl.where(own, x, 0.0), 1, PEAK), result)
    return result


def group_in_tile(size: int, groups: int) -> Any:
    """For `_over_groups`. A row that is one group also takes in the zeros after it, which spares the slow case."""
    return tl.constexpr(size if groups > 1 else power_of_two(size))


@triton.jit
def spread(x: tl.tensor, GROUP: tl.constexpr, TOP: tl.constexpr) -> tl.tuple:
    """(values whose largest magnitude in each group is TOP, the scales that undo that)"""
    peak = _over_groups(tl.abs(x), GROUP, True)
    top = tl.full(peak.shape, TOP, tl.float32)
    return x * tl.where(peak > _TINY, tl.div_rn(top, peak), 0.0), tl.div_rn(peak, top)


@triton.jit
def saturated(x: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """For FP8, whose TOP is 448, the store rounds. Integers round half to even here, and NaN becomes the lowest."""
    x = tl.where(x > TOP, TOP, x)
    return tl.where(x < -TOP, -TOP, x) if TOP == 448 else tl.where(x >= -TOP - 1, x, -TOP - 1) + _WHOLE - _WHOLE


class CodedRows(NamedTuple):
    """Where a quantised row goes. Without `statistics` the scale is static, and has been applied."""

    codes: View
    statistics: View | None
    GROUP: Any
    TOP: Any


def coded_rows(out: torch.Tensor | QuantizedRows) -> CodedRows:
    if isinstance(out, torch.Tensor):
        return CodedRows(view(out), None, tl.constexpr(1), tl.constexpr(127 if out.dtype == torch.int8 else 448))
    group = group_in_tile(out.group_size, out.statistics.shape[1])
    return CodedRows(view(out.data), view(out.statistics), group, tl.constexpr(127))


@triton.jit
def store_codes(out: CodedRows, rows: tl.tensor, columns: tl.tensor, y: tl.tensor, mask: tl.tensor) -> None:
    """The mask takes in the padding of the rows, where `y` is zero."""
    if out.statistics is None:
        codes = saturated(y, out.TOP)
    else:
        y, scales = spread(y, out.GROUP, out.TOP)
        codes = saturated(y, out.TOP)
        sums = _over_groups(codes, out.GROUP, False)
        groups = columns // out.GROUP
        leads = columns % out.GROUP == 0
        store(out.statistics, (rows, groups, 0), scales, mask & leads)
        store(out.statistics, (rows, groups, 1), scales * sums, mask & leads)
        store(out.statistics, (rows, groups, 2), sums, mask & leads)
    store(out.codes, (rows, columns), codes, mask)


@triton.jit
def _quantize(tiles: Tiling, routes: Routes, x: View, width: tl.tensor, smooth: View | None, out: CodedRows) -> None:
    rows, columns, held, inside = tile_of(tiles, tl.program_id(0))
    sources, experts, held = routed(routes, rows, held)
    y = load(x, (sources, columns), held & (columns < width))
    if smooth is not None:
        y *= load(smooth, (experts, columns), held & (columns < width))
    store_codes(out, rows, columns, y, held & inside)


def quantize(x: torch.Tensor, scale: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    tiles = tiling(*out.shape)
    launch(_quantize, tiles.grid, tiles, routes_of(routing), view(x), x.shape[1], view(scale, 2), coded_rows(out))


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, routing: Routing, out: QuantizedRows) -> None:
    size = out.group_size
    tiles = tiling(*out.data.shape, whole_rows=size != power_of_two(size), at_least=power_of_two(size))
    arguments = routes_of(routing), view(x), x.shape[1], view(smooth, 2), coded_rows(out)
    launch(_quantize, tiles.grid, tiles, *arguments, warps=tiles.warps)
