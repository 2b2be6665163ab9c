"""Tensors of attention heads, and paged caches, as kernels see them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...formats import Cache, QuantizedTensor
from ...formats.quantized import broadcast_strides, largest_code, scaled_by_row
from ...runtime import settings
from .rows import WIDTH
from .simd import Buffer, Const, Ptr, inline

_USUAL_SIZES = (64, 128)


class Heads(NamedTuple):
    """[tokens, heads, size], with each head contiguous."""

    data: Buffer
    token_stride: int
    head_stride: int
    heads: int
    size: int


def heads_of(x: torch.Tensor | None) -> Any:
    if x is None:
        return None
    token_stride, head_stride, _ = x.stride()
    _, heads, size = x.shape
    return Heads(x, token_stride, head_stride, heads, size)


@inline
def head_at(x: Heads, token: int, head: int) -> Ptr:
    return x.data + token * x.token_stride + head * x.head_stride  # type: ignore[no-any-return]


class Scales(NamedTuple):
    """[pages, heads, page size, groups], where a stride of 0 shares them."""

    data: Buffer
    page_stride: int
    head_stride: int
    token_stride: int
    group_stride: int
    group_size: int
    largest_code: float
    spread: str  # what shares a scale: the whole "head", whole "vectors", a single "channel", or "any" run
    static: bool


def _padded(strides: Sequence[int]) -> Sequence[int]:
    return strides if len(strides) == 4 else (0, 0, *strides)


def _scales_of(cache: QuantizedTensor) -> Scales:
    scales = scaled_by_row(cache).scales
    size = cache.group_size
    page, head, token, group = _padded(broadcast_strides(scales))
    if scales.shape[-1] == 1:
        spread = "head"
    else:
        spread = "vectors" if size % WIDTH == 0 else "channel" if size == group == 1 else "any"
    return Scales(scales, page, head, token, group, size, largest_code(cache), spread, cache.static)


class Pages(NamedTuple):
    """[pages, heads, page size, size], with any strides. Strides count what is stored, and sizes what it stands for."""

    data: Buffer
    page_stride: int
    head_stride: int
    token_stride: int
    channel_stride: int
    page_size: int
    size: int
    scales: Scales | None
    nibbles: Const  # as in `QuantizedTensor`, or 0
    contiguous: bool  # along the channels
    lanes: Const  # channels that are converted together
    usual_size: Const  # `size` if that is a common one, so that its loops need no tails; else 0


def pages_of(cache: Cache | None) -> Any:
    """A matrix counts as one head of one page."""
    if cache is None:
        return None
    data, scales, nibbles = (
        (cache, None, 0) if isinstance(cache, torch.Tensor) else (cache.codes, _scales_of(cache), cache.nibbles or 0)
    )
    page, head, token, channel = _padded(data.stride())
    *_, page_size, size = cache.shape
    target = settings().target
    grouped = scales is not None and scales.spread in ("vectors", "any")
    lanes = 4 * WIDTH if target.lanes == WIDTH and channel == 1 and not grouped else WIDTH
    return Pages(
        data,
        page,
        head,
        token,
        channel,
        page_size,
        size,
        scales,
        nibbles,
        channel == 1,
        lanes,
        size * (size in _USUAL_SIZES),
    )


@inline
def size_of(cache: Pages) -> int:
    return cache.usual_size if cache.usual_size else cache.size


@inline
def row_in(cache: Pages, page: int, head: int, row: int) -> Ptr:
    stored = row >> 1 if cache.nibbles == -2 else row
    return cache.data + page * cache.page_stride + head * cache.head_stride + stored * cache.token_stride  # type: ignore[no-any-return]


@inline
def scales_in(scales: Scales, page: int, head: int, row: int) -> Ptr:
    return scales.data + page * scales.page_stride + head * scales.head_stride + row * scales.token_stride  # type: ignore[no-any-return]
