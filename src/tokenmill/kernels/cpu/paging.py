"""Tensors of attention heads, and paged caches, as kernels see them."""

from typing import Any, NamedTuple

import torch

from .simd import Buffer, Ptr, copy, inline


class Heads(NamedTuple):
    """[tokens, heads, size], with each head contiguous."""

    data: Buffer
    token_stride: int
    head_stride: int
    heads: int
    size: int


def heads_of(x: torch.Tensor | None) -> Any:
    return None if x is None else Heads(x, *x.stride()[:2], *x.shape[1:])


@inline
def head_at(x: Heads, token: int, head: int) -> Ptr:
    return x.data + token * x.token_stride + head * x.head_stride  # type: ignore[no-any-return]


class Pages(NamedTuple):
    """[pages, heads, page size, size], with any strides."""

    data: Buffer
    page_stride: int
    head_stride: int
    token_stride: int
    channel_stride: int
    page_size: int
    size: int


def pages_of(cache: Any) -> Pages:
    return Pages(cache, *cache.stride(), *cache.shape[2:])


@inline
def offset_in(cache: Pages, table: Ptr, head: int, position: int) -> int:
    """Where a head of the token at `position` starts, given its sequence's row of the page table."""
    page, row = position // cache.page_size, position % cache.page_size
    return table[page] * cache.page_stride + head * cache.head_stride + row * cache.token_stride  # type: ignore[no-any-return]


@inline
def scatter(to: Ptr, stride: int, source: Ptr, count: int) -> None:
    for i in range(count):
        copy(to + i * stride, source + i, 1)
