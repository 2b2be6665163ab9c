"""Quantises activations, in the float32 arithmetic by which the reference defines the codes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import QuantizedRows, Routing
from .runtime import (
    Routes,
    Tiling,
    View,
    launch,
    load,
    next_power_of_two,
    routed,
    routes_of,
    store,
    tile_of,
    tiling,
    view,
)

_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # a float32 of this size has no fraction
_TINY = tl.constexpr(1e-35)  # a scale below this may have no finite inverse


@triton.jit
def _reduce(x: tl.tensor, AXIS: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    return tl.max(x, AXIS, keep_dims=True) if MAX else tl.sum(x, AXIS, keep_dims=True)


@triton.jit
def _reduce_groups(x: tl.tensor, GROUP: tl.constexpr, MAX: tl.constexpr) -> tl.tensor:
    """Replaces each value of a tile by its group's sum or, if MAX, its maximum, which must not be negative."""
    HEIGHT: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    if GROUP >= WIDTH:
        result = tl.broadcast_to(_reduce(x, 1, MAX), (HEIGHT, WIDTH))
    elif WIDTH % GROUP == 0:
        groups = tl.reshape(x, (HEIGHT, WIDTH // GROUP, GROUP))
        result = tl.reshape(tl.broadcast_to(_reduce(groups, 2, MAX), groups.shape), (HEIGHT, WIDTH))
    else:
        result = x
        for group in range((WIDTH + GROUP - 1) // GROUP):
            own = tl.arange(0, WIDTH)[None, :] // GROUP == group
            result = tl.where(own, _reduce(tl.where(own, x, 0.0), 1, MAX), result)
    return result


def group_in_tile(size: int, groups: int) -> Any:
    """Returns the GROUP for `_reduce_groups`.

    A row that is one group also takes in the zeros after it, which spares the slow case.
    """
    return tl.constexpr(size if groups > 1 else next_power_of_two(size))


@triton.jit
def scale_groups(x: tl.tensor, GROUP: tl.constexpr, QMAX: tl.constexpr) -> tl.tuple:
    """Returns `x` scaled so that each group's largest magnitude is QMAX, and the absmax scales that undo that."""
    amax = _reduce_groups(tl.abs(x), GROUP, True)
    qmax = tl.full(amax.shape, QMAX, tl.float32)
    return x * tl.where(amax > _TINY, tl.div_rn(qmax, amax), 0.0), tl.div_rn(amax, qmax)


@triton.jit
def saturated(x: tl.tensor, QMAX: tl.constexpr) -> tl.tensor:
    """Clamps `x` to the range of the codes.

    For FP8, whose QMAX is 448, the store rounds. Integers round half to even here, and NaN becomes the lowest.
    """
    x = tl.where(x > QMAX, QMAX, x)
    return (
        tl.where(x < -QMAX, -QMAX, x)
        if QMAX == 448
        else tl.where(x >= -QMAX - 1, x, -QMAX - 1) + _ROUNDING_BIAS - _ROUNDING_BIAS
    )


class CodedRows(NamedTuple):
    """The destination of quantised rows. Without `statistics` the scale is static, and has been applied."""

    codes: View
    statistics: View | None
    GROUP: Any
    QMAX: Any


def coded_rows(out: torch.Tensor | QuantizedRows) -> CodedRows:
    if isinstance(out, torch.Tensor):
        return CodedRows(
            codes=view(out),
            statistics=None,
            GROUP=tl.constexpr(1),
            QMAX=tl.constexpr(127 if out.dtype == torch.int8 else 448),
        )
    group = group_in_tile(out.group_size, out.statistics.shape[1])
    return CodedRows(codes=view(out.data), statistics=view(out.statistics), GROUP=group, QMAX=tl.constexpr(127))


@triton.jit
def store_codes(out: CodedRows, rows: tl.tensor, columns: tl.tensor, y: tl.tensor, mask: tl.tensor) -> None:
    """Quantises and stores a tile. `mask` takes in the padding of the rows, where `y` is zero."""
    if out.statistics is None:
        codes = saturated(y, out.QMAX)
    else:
        y, scales = scale_groups(y, out.GROUP, out.QMAX)
        codes = saturated(y, out.QMAX)
        sums = _reduce_groups(codes, out.GROUP, False)
        groups = columns // out.GROUP
        leads = columns % out.GROUP == 0
        store(out.statistics, (rows, groups, 0), scales, mask & leads)
        store(out.statistics, (rows, groups, 1), scales * sums, mask & leads)
        store(out.statistics, (rows, groups, 2), sums, mask & leads)
    store(out.codes, (rows, columns), codes, mask)


@triton.jit
def _quantize(tiles: Tiling, routes: Routes, x: View, width: tl.tensor, smooth: View | None, out: CodedRows) -> None:
    rows, columns, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    sources, experts, row_mask = routed(routes, rows, row_mask)
    y = load(x, (sources, columns), row_mask & (columns < width))
    if smooth is not None:
        y *= load(smooth, (experts, columns), row_mask & (columns < width))
    store_codes(out, rows, columns, y, row_mask & col_mask)


def quantize(x: torch.Tensor, scale: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    tiles = tiling(*out.shape)
    launch(_quantize, tiles.grid, tiles, routes_of(routing), view(x), x.shape[1], view(scale, 2), coded_rows(out))


def quantize_rows(x: torch.Tensor, smooth: torch.Tensor | None, routing: Routing, out: QuantizedRows) -> None:
    size = out.group_size
    tiles = tiling(*out.data.shape, whole_rows=size != next_power_of_two(size), at_least=next_power_of_two(size))
    arguments = routes_of(routing), view(x), x.shape[1], view(smooth, 2), coded_rows(out)
    launch(_quantize, tiles.grid, tiles, *arguments, warps=tiles.warps)
