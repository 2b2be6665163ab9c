"""Writing tokens to a paged cache, with the rotation in the same launch, and reading them back."""

from typing import Any, NamedTuple

import torch

from ...formats import Cache, Destination, Rotation
from .codec import decode, encode, fetch_elements, fetch_row
from .jit import Kernel
from .paging import Heads, Pages, head_at, heads_of, pages_of, size_of
from .rope import Turn, turn_in_place, turned_copy
from .rows import WIDTH, Share, rows_for, upcoming_row
from .simd import F32, Buffer, Ptr, divide, inline, routine, view


class _Store(NamedTuple):
    source: Heads
    turn: Turn | None
    cache: Pages
    slots: Buffer | None


class _Tokens(NamedTuple):
    share: Share
    parity: int  # where two slots share each byte, the odd ones wait for a second launch, so that no threads collide
    q: Heads | None
    q_turn: Turn | None
    k: _Store | None
    v: _Store | None
    second_k: _Store | None
    second_v: _Store | None


@inline
def _slot_of(slots: Buffer | None, token: int) -> int:
    return token if slots is None else slots[token]


@inline
def _place_of(cache: Pages, slot: int) -> tuple[int, int]:
    return divide(max(slot, 0), cache.page_size)


@inline
def _store_token(part: _Store, share: Share, token: int, values: Ptr) -> None:
    cache = part.cache
    slot = _slot_of(part.slots, token)
    if slot < 0:
        return
    later = upcoming_row(share, token)
    page, row = _place_of(cache, slot)
    later_page, later_row = _place_of(cache, _slot_of(part.slots, later))
    for head in range(part.source.heads):
        fetch_elements(head_at(part.source, later, head), size_of(cache))
        fetch_row(cache, later_page, head, later_row)
        if part.turn is None:
            encode(cache, page, head, row, head_at(part.source, token, head), values)
        else:
            turned_copy(values, head_at(part.source, token, head), cache.size, part.turn, token)
            encode(cache, page, head, row, values, values + cache.size + WIDTH)


@routine
def _store(part: _Store | None, a: _Tokens, task: int, values: Ptr) -> None:
    if part is not None and (part.cache.nibbles == -2 or a.parity == 0):
        for token in rows_for(a.share, task):
            if part.cache.nibbles != -2 or _slot_of(part.slots, token) & 1 == a.parity:
                _store_token(part, a.share, token, values)


@Kernel
def rotate_and_store(a: _Tokens, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    if a.q is not None and a.q_turn is not None and a.parity == 0:
        for token in rows_for(a.share, task):
            for head in range(a.q.heads):
                turn_in_place(head_at(a.q, token, head), a.q.size, a.q_turn, token, values)
    _store(a.k, a, task, values)
    _store(a.v, a, task, values)
    _store(a.second_k, a, task, values)
    _store(a.second_v, a, task, values)


def _stores(k: Heads, v: Heads | None, turn: Turn | None, to: Destination | None) -> tuple[Any, Any]:
    if to is None:
        return None, None
    return _Store(k, turn, pages_of(to.k_cache), to.slots), v and _Store(v, None, pages_of(to.v_cache), to.slots)


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    rotation: Rotation | None,
    first: Destination | None,
    second: Destination | None,
) -> None:
    shapes = [x.shape for x in (q, k, v) if x is not None]
    share = Share.of(shapes[0][0], sum([heads * size for _, heads, size in shapes]))
    q_turn = rotation and Turn.of(rotation, rotation.q_norm)
    parts = heads_of(k), heads_of(v), rotation and first and Turn.of(rotation, rotation.k_norm)
    stores = (*_stores(*parts, first), *_stores(*parts, second))
    size = max([shape[2] for shape in shapes])
    for parity in range(1 + any(store and store.cache.nibbles == -2 for store in stores)):
        rotate_and_store.launch(share.tasks, _Tokens(share, parity, heads_of(q), q_turn, *stores), 8 * (size + WIDTH))


class _Read(NamedTuple):
    share: Share
    cache: Pages
    slots: Buffer | None
    out: Heads


@Kernel
def read_tokens(a: _Read, task: int, scratch: Ptr) -> None:
    for token in rows_for(a.share, task):
        slot = _slot_of(a.slots, token)
        if slot >= 0:
            later = upcoming_row(a.share, token)
            page, row = _place_of(a.cache, slot)
            later_page, later_row = _place_of(a.cache, _slot_of(a.slots, later))
            for head in range(a.out.heads):
                fetch_row(a.cache, later_page, head, later_row)
                fetch_elements(head_at(a.out, later, head), size_of(a.cache))
                decode(head_at(a.out, token, head), WIDTH, a.cache, page, head, row, size_of(a.cache))


def read_cache(cache: Cache, slots: torch.Tensor | None, out: torch.Tensor) -> None:
    tokens, heads, size = out.shape
    share = Share.of(tokens, heads * size)
    read_tokens.launch(share.tasks, _Read(share, pages_of(cache), slots, heads_of(out)))
