"""Reads and writes the tokens of a paged KV cache in any precision. Tiles are [tokens, channels]."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Cache
from ...formats.quantized import largest_code
from .quantize import group_in_tile, saturated, scale_groups
from .runtime import View, load, load_raw, next_power_of_two, store, varying, view

_LARGEST_USUAL_PAGE = 256


class Pages(NamedTuple):
    """The kernel's view of a paged cache. The defaults describe one of floats."""

    data: View  # [pages, heads, page_size, head_dim]: floats or codes
    scales: View | None
    page_size: Any  # as `varying` passes it. A usual one is a constant, so that dividing by it is a shift
    HEAD_DIM: Any
    BLOCK_D: Any  # head_dim, padded to a power of two
    GROUP: Any = tl.constexpr(1)  # channels that share a scale
    NIBBLES: Any = tl.constexpr(0)  # 0, or as in `QuantizedTensor`
    STATIC: Any = tl.constexpr(False)
    QMAX: Any = tl.constexpr(0)  # the largest code


def pages_of(cache: Cache, at_least: int = 2) -> Pages:
    count, _, page_size, head_dim = cache.shape
    # Keys that are not paged come as one page, whose size differs between calls.
    usual = count > 1 and page_size == next_power_of_two(page_size) <= _LARGEST_USUAL_PAGE
    pages = Pages(
        data=view(cache if isinstance(cache, torch.Tensor) else cache.codes),
        scales=None,
        page_size=tl.constexpr(varying(page_size)) if usual else varying(page_size),
        HEAD_DIM=tl.constexpr(head_dim),
        BLOCK_D=tl.constexpr(next_power_of_two(head_dim, at_least)),
    )
    if isinstance(cache, torch.Tensor):
        return pages
    return pages._replace(
        scales=view(cache.scales),
        GROUP=group_in_tile(cache.group_size, cache.scales.shape[3]),
        NIBBLES=tl.constexpr(cache.nibbles or 0),
        STATIC=tl.constexpr(cache.static),
        QMAX=tl.constexpr(int(largest_code(cache))),
    )


@triton.jit
def unpack_int4(pairs: tl.tensor) -> tl.tensor:
    """Returns the signed nibbles of int8 [rows, n] as [rows, 2n]."""
    return tl.interleave(pairs << 4 >> 4, pairs >> 4)


@triton.jit
def _scales(cache: Pages, page: tl.tensor, head: tl.tensor, row: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    if cache.GROUP >= cache.BLOCK_D:
        scales = load(cache.scales, (page, head, row, 0), row_mask)
    elif cache.BLOCK_D % cache.GROUP == 0:
        GROUPS: tl.constexpr = cache.BLOCK_D // cache.GROUP
        groups = tl.arange(0, GROUPS)[None, :]
        each = load(cache.scales, (page, head, row, groups), row_mask & (groups * cache.GROUP < cache.HEAD_DIM))
        scales = tl.broadcast_to(each[:, :, None], (page.shape[0], GROUPS, cache.GROUP))
        scales = tl.reshape(scales, (page.shape[0], cache.BLOCK_D))
    else:
        channels = tl.arange(0, cache.BLOCK_D)[None, :]
        scales = load(cache.scales, (page, head, row, channels // cache.GROUP), row_mask & (channels < cache.HEAD_DIM))
    return scales


@triton.jit
def read_tokens(cache: Pages, page: tl.tensor, head: tl.tensor, row: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Loads [tokens, BLOCK_D] from places [tokens, 1]: floats as they are stored, or codes dequantised to float32.

    Masked tokens and the channels past head_dim are zero.
    """
    if cache.NIBBLES == -1:
        pairs = tl.arange(0, cache.BLOCK_D // 2)[None, :]
        x = unpack_int4(load_raw(cache.data, (page, head, row, pairs), row_mask & (pairs < cache.HEAD_DIM // 2)))
    else:
        channels = tl.arange(0, cache.BLOCK_D)[None, :]
        line = row // 2 if cache.NIBBLES == -2 else row
        x = load_raw(cache.data, (page, head, line, channels), row_mask & (channels < cache.HEAD_DIM))
        if cache.NIBBLES == -2:
            x = tl.where(row % 2 == 0, x << 4, x) >> 4
    if cache.scales is not None:
        x = x.to(tl.float32) * _scales(cache, page, head, row, row_mask)
    return x


@triton.jit
def write_tokens(
    cache: Pages, page: tl.tensor, head: tl.tensor, row: tl.tensor, x: tl.tensor, row_mask: tl.tensor
) -> None:
    """Quantises and stores float32 `x` [tokens, BLOCK_D], which must be zero past head_dim.

    Tokens that share a byte need separate launches.
    """
    channels = tl.arange(0, cache.BLOCK_D)[None, :]
    mask = row_mask & (channels < cache.HEAD_DIM)
    if cache.scales is not None:
        if cache.STATIC:
            scales = _scales(cache, page, head, row, row_mask)
            x = tl.where(scales == 0, 0.0, tl.div_rn(x, scales))
        else:
            x, scales = scale_groups(x, cache.GROUP, cache.QMAX)
            leads = channels % cache.GROUP == 0
            store(cache.scales, (page, head, row, channels // cache.GROUP), scales, mask & leads)
        x = saturated(x, cache.QMAX)
    if cache.NIBBLES == -1:
        pairs = tl.arange(0, cache.BLOCK_D // 2)[None, :]
        low, high = tl.split(tl.reshape(x.to(tl.int8), (x.shape[0], cache.BLOCK_D // 2, 2)))
        store(cache.data, (page, head, row, pairs), low & 15 | high << 4, row_mask & (pairs < cache.HEAD_DIM // 2))
    elif cache.NIBBLES == -2:
        place = (page, head, row // 2, channels)
        codes = x.to(tl.int8)
        both = load_raw(cache.data, place, mask)
        store(cache.data, place, tl.where(row % 2 == 0, both & -16 | codes & 15, both & 15 | codes << 4), mask)
    else:
        store(cache.data, (page, head, row, channels), x, mask)
