"""Reading and writing the tokens of a cache in any precision. Tiles are [tokens, channels]."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Cache
from ...formats.quantized import largest_code
from .quantize import group_in_tile, saturated, spread
from .runtime import View, fetch, load, power_of_two, store, view

_LARGEST_USUAL_PAGE = 256


class Pages(NamedTuple):
    data: View  # [pages, heads, rows, channels]: floats or codes
    scales: View | None
    rows: Any  # in a page. A usual number is a constant, so that dividing by it is a shift
    SIZE: Any
    WIDTH: Any  # of a tile
    GROUP: Any
    NIBBLES: Any  # 0, or as in `QuantizedTensor`
    STATIC: Any
    TOP: Any


def pages_of(cache: Cache, at_least: int = 2) -> Pages:
    _, _, rows, size = cache.shape
    usual = rows == power_of_two(rows) <= _LARGEST_USUAL_PAGE
    sizes = tl.constexpr(rows) if usual else rows, tl.constexpr(size), tl.constexpr(power_of_two(size, at_least))
    if isinstance(cache, torch.Tensor):
        return Pages(view(cache), None, *sizes, *map(tl.constexpr, (1, 0, False, 0)))
    group = group_in_tile(cache.group_size, cache.scales.shape[3])
    coding = map(tl.constexpr, (cache.nibbles or 0, cache.static, int(largest_code(cache))))
    return Pages(view(cache.codes), view(cache.scales), *sizes, group, *coding)


@triton.jit
def unpacked(pairs: tl.tensor) -> tl.tensor:
    """The signed nibbles of int8 [rows, n], as [rows, 2n]."""
    return tl.interleave(pairs << 4 >> 4, pairs >> 4)


@triton.jit
def _scales(cache: Pages, page: tl.tensor, head: tl.tensor, row: tl.tensor, held: tl.tensor) -> tl.tensor:
    if cache.GROUP >= cache.WIDTH:
        scales = load(cache.scales, (page, head, row, 0), held)
    elif cache.WIDTH % cache.GROUP == 0:
        GROUPS: tl.constexpr = cache.WIDTH // cache.GROUP
        groups = tl.arange(0, GROUPS)[None, :]
        each = load(cache.scales, (page, head, row, groups), held & (groups * cache.GROUP < cache.SIZE))
        scales = tl.broadcast_to(each[:, :, None], (page.shape[0], GROUPS, cache.GROUP))
        scales = tl.reshape(scales, (page.shape[0], cache.WIDTH))
    else:
        channels = tl.arange(0, cache.WIDTH)[None, :]
        scales = load(cache.scales, (page, head, row, channels // cache.GROUP), held & (channels < cache.SIZE))
    return scales


@triton.jit
def read_tokens(cache: Pages, page: tl.tensor, head: tl.tensor, row: tl.tensor, held: tl.tensor) -> tl.tensor:
    """[tokens, WIDTH] for places [tokens, 1]: floats as they are stored, or float32 from codes. The rest is zero."""
    if cache.NIBBLES == -1:
        pairs = tl.arange(0, cache.WIDTH // 2)[None, :]
        x = unpacked(fetch(cache.data, (page, head, row, pairs), held & (pairs < cache.SIZE // 2)))
    else:
        channels = tl.arange(0, cache.WIDTH)[None, :]
        line = row // 2 if cache.NIBBLES == -2 else row
        x = fetch(cache.data, (page, head, line, channels), held & (channels < cache.SIZE))
        if cache.NIBBLES == -2:
            x = tl.where(row % 2 == 0, x << 4, x) >> 4
    if cache.scales is not None:
        x = x.to(tl.float32) * _scales(cache, page, head, row, held)
    return x


@triton.jit
def write_tokens(cache: Pages, page: tl.tensor, head: tl.tensor, row: tl.tensor, x: tl.tensor, held: tl.tensor) -> None:
    """`x` is float32 [tokens, WIDTH], and zero past the size. Tokens that share a byte need separate launches."""
    channels = tl.arange(0, cache.WIDTH)[None, :]
    mask = held & (channels < cache.SIZE)
    if cache.scales is not None:
        if cache.STATIC:
            scales = _scales(cache, page, head, row, held)
            x = tl.where(scales == 0, 0.0, tl.div_rn(x, scales))
        else:
            x, scales = spread(x, cache.GROUP, cache.TOP)
            leads = channels % cache.GROUP == 0
            store(cache.scales, (page, head, row, channels // cache.GROUP), scales, mask & leads)
        x = saturated(x, cache.TOP)
    if cache.NIBBLES == -1:
        pairs = tl.arange(0, cache.WIDTH // 2)[None, :]
        low, high = tl.split(tl.reshape(x.to(tl.int8), (x.shape[0], cache.WIDTH // 2, 2)))
        store(cache.data, (page, head, row, pairs), low & 15 | high << 4, held & (pairs < cache.SIZE // 2))
    elif cache.NIBBLES == -2:
        place = (page, head, row // 2, channels)
        codes = x.to(tl.int8)
        both = fetch(cache.data, place, mask)
        store(cache.data, place, tl.where(row % 2 == 0, both & -16 | codes & 15, both & 15 | codes << 4), mask)
    else:
        store(cache.data, (page, head, row, channels), x, mask)
