"""The kernels' views of tensors of attention heads, and of paged KV caches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...formats import Cache, QuantizedTensor
from ...formats.quantized import broadcast_strides, largest_code, scaled_by_row
from ...runtime import settings
from .rows import WIDTH
from .simd import Buffer, Const, Ptr, inline

_COMMON_HEAD_DIMS = (64, 128)


class Heads(NamedTuple):
    """A tensor [tokens, heads, head_dim] in which each head is contiguous."""

    data: Buffer
    token_stride: int
    head_stride: int
    heads: int
    head_dim: int


def heads_of(x: torch.Tensor | None) -> Any:
    if x is None:
        return None
    token_stride, head_stride, _ = x.stride()
    _, heads, head_dim = x.shape
    return Heads(data=x, token_stride=token_stride, head_stride=head_stride, heads=heads, head_dim=head_dim)


@inline
def head_at(x: Heads, token: int, head: int) -> Ptr:
    return x.data + token * x.token_stride + head * x.head_stride  # type: ignore[no-any-return]


class Scales(NamedTuple):
    """The scales [pages, heads, page_size, groups] of a quantised cache, which a stride of 0 broadcasts."""

    data: Buffer
    page_stride: int
    head_stride: int
    token_stride: int
    group_stride: int
    group_size: int
    largest_code: float
    granularity: str  # what shares a scale: the whole "head", whole "vectors", a single "channel", or "any" run
    static: bool


def _padded(strides: Sequence[int]) -> Sequence[int]:
    return strides if len(strides) == 4 else (0, 0, *strides)


def _scales_of(cache: QuantizedTensor) -> Scales:
    scales = scaled_by_row(cache).scales
    group_size = cache.group_size
    page, head, token, group = _padded(broadcast_strides(scales))
    if scales.shape[-1] == 1:
        granularity = "head"
    else:
        granularity = "vectors" if group_size % WIDTH == 0 else "channel" if group_size == group == 1 else "any"
    return Scales(
        data=scales,
        page_stride=page,
        head_stride=head,
        token_stride=token,
        group_stride=group,
        group_size=group_size,
        largest_code=largest_code(cache),
        granularity=granularity,
        static=cache.static,
    )


class Pages(NamedTuple):
    """A paged cache [pages, heads, page_size, head_dim], with any strides.

    Strides count stored elements, and sizes count values. They differ where a byte holds two 4-bit codes.
    """

    data: Buffer
    page_stride: int
    head_stride: int
    token_stride: int
    channel_stride: int
    page_size: int
    head_dim: int
    scales: Scales | None
    nibbles: Const  # as in `QuantizedTensor`, or 0
    contiguous: bool  # along the channels
    unpacked: bool  # each value is an element, times at most a scale for its token, and those lie side by side
    lanes: Const  # channels that are converted together
    static_head_dim: Const  # `head_dim` if that is a common one, so that its loops need no tails; else 0


def pages_of(cache: Cache | None) -> Any:
    """Returns the `Pages` of a cache, or None for None. A matrix counts as one head of one page."""
    if cache is None:
        return None
    if isinstance(cache, torch.Tensor):
        data = cache
        scales = None
        nibbles = 0
    else:
        data = cache.codes
        scales = _scales_of(cache)
        nibbles = cache.nibbles or 0
    page, head, token, channel = _padded(data.stride())
    *_, page_size, head_dim = cache.shape
    target = settings().target
    grouped = scales is not None and scales.granularity in ("vectors", "any")
    lanes = 4 * WIDTH if target.lanes == WIDTH and channel == 1 and not grouped else WIDTH
    return Pages(
        data=data,
        page_stride=page,
        head_stride=head,
        token_stride=token,
        channel_stride=channel,
        page_size=page_size,
        head_dim=head_dim,
        scales=scales,
        nibbles=nibbles,
        contiguous=channel == 1,
        unpacked=scales is None or (not nibbles and scales.granularity == "head" and scales.token_stride == 1),
        lanes=lanes,
        static_head_dim=head_dim * (head_dim in _COMMON_HEAD_DIMS),
    )


@inline
def head_dim_of(cache: Pages) -> int:
    return cache.static_head_dim if cache.static_head_dim else cache.head_dim


@inline
def row_in(cache: Pages, page: int, head: int, row: int) -> Ptr:
    stored = row >> 1 if cache.nibbles == -2 else row
    return cache.data + page * cache.page_stride + head * cache.head_stride + stored * cache.token_stride  # type: ignore[no-any-return]


@inline
def scales_in(scales: Scales, page: int, head: int, row: int) -> Ptr:
    return scales.data + page * scales.page_stride + head * scales.head_stride + row * scales.token_stride  # type: ignore[no-any-return]
