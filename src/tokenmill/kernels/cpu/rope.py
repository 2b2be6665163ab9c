"""Rotary position embedding and the write to a paged cache, apart or in one launch."""

from typing import NamedTuple

import torch

from .paging import Heads, Pages, head_at, heads_of, pages_of, scatter
from .rows import WIDTH, Rows, Share, convert_row, row_at, rows_for, rows_of
from .runtime import Kernel
from .simd import F32, Buffer, Ptr, fma, inline, iota, load_part, store_part, swap_pairs, view, where


class _Rotation(NamedTuple):
    cos: Rows
    sin: Rows
    positions: Buffer
    width: int
    interleaved: bool


class _Store(NamedTuple):
    source: Heads
    cache: Pages


class _Tokens(NamedTuple):
    share: Share
    rotation: _Rotation | None
    q: Heads | None
    k: _Store | None
    v: _Store | None
    slots: Buffer


@inline
def _rotate(x: Ptr, rotation: _Rotation, token: int) -> None:
    """In place. The two columns of a pair each take their own entry of the tables."""
    position = rotation.positions[token]
    cos, sin = row_at(rotation.cos, position), row_at(rotation.sin, position)
    if rotation.interleaved:
        for i in range(0, rotation.width, WIDTH):
            left = rotation.width - i
            pairs = load_part(x + i, WIDTH, left)
            turned = swap_pairs(pairs) * where((iota(WIDTH) & 1) == 0, -1.0, 1.0) * load_part(sin + i, WIDTH, left)
            store_part(x + i, fma(pairs, load_part(cos + i, WIDTH, left), turned), left)
        return
    half = rotation.width // 2
    for i in range(0, half, WIDTH):
        j, left = half + i, half - i
        low, high = load_part(x + i, WIDTH, left), load_part(x + j, WIDTH, left)
        store_part(x + i, fma(low, load_part(cos + i, WIDTH, left), -high * load_part(sin + i, WIDTH, left)), left)
        store_part(x + j, fma(high, load_part(cos + j, WIDTH, left), low * load_part(sin + j, WIDTH, left)), left)


@inline
def _store(part: _Store, token: int, slot: int, rotation: _Rotation | None, values: Ptr) -> None:
    cache, size = part.cache, part.source.size
    row = cache.data + slot // cache.page_size * cache.page_stride + slot % cache.page_size * cache.token_stride
    for head in range(part.source.heads):
        convert_row(values, head_at(part.source, token, head), size)
        if rotation is not None:
            _rotate(values, rotation, token)
        if cache.channel_stride == 1:
            convert_row(row + head * cache.head_stride, values, size)
        else:
            narrowed = view(values + size, cache.data.dtype)
            convert_row(narrowed, values, size)
            scatter(row + head * cache.head_stride, cache.channel_stride, narrowed, size)


@Kernel
def rotate_and_store(a: _Tokens, task: int, scratch: Ptr) -> None:
    for token in rows_for(a.share, task):
        if a.q is not None and a.rotation is not None:
            for head in range(a.q.heads):
                _rotate(head_at(a.q, token, head), a.rotation, token)
        if a.k is not None and a.slots[token] >= 0:
            _store(a.k, token, a.slots[token], a.rotation, view(scratch, F32))
            if a.v is not None:
                _store(a.v, token, a.slots[token], None, view(scratch, F32))


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    positions: torch.Tensor | None,
    interleaved: bool,
    k_cache: torch.Tensor | None,
    v_cache: torch.Tensor | None,
    slots: torch.Tensor | None,
) -> None:
    given = [x for x in (q, k, v) if x is not None]
    share = Share.of(len(given[0]), sum(x.shape[1] * x.shape[2] for x in given))
    rotation = None if cos is None else _Rotation(rows_of(cos), rows_of(sin), positions, cos.shape[1], interleaved)
    keys, values = (
        None if x is None else _Store(heads_of(x), pages_of(cache)) for x, cache in ((k, k_cache), (v, v_cache))
    )
    arguments = _Tokens(share, rotation, heads_of(q), keys, values, slots)
    rotate_and_store.launch(share.tasks, arguments, 8 * max(x.shape[2] for x in given))
