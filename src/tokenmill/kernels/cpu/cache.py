"""Writes tokens to a paged KV cache by their slot mapping, fused with RoPE, and reads them back."""

from typing import Any, NamedTuple

import torch

from ...formats import Cache, Destination, Rotation
from .codec import prefetch_elements, prefetch_head, read_head, write_head
from .jit import Kernel
from .paging import Heads, Pages, head_at, head_dim_of, heads_of, pages_of
from .rope import Rope, rope_in_place, rope_into
from .rows import WIDTH, Grid, row_to_prefetch, task_rows
from .simd import F32, Buffer, Ptr, divide, inline, routine, view


class _Store(NamedTuple):
    source: Heads
    rope: Rope | None
    cache: Pages
    slots: Buffer | None


class _Tokens(NamedTuple):
    grid: Grid
    parity: int  # where two slots share each byte, the odd ones wait for a second launch, so that no threads collide
    q: Heads | None
    q_rope: Rope | None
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
def _store_token(part: _Store, grid: Grid, token: int, values: Ptr) -> None:
    cache = part.cache
    slot = _slot_of(part.slots, token)
    if slot < 0:
        return
    later = row_to_prefetch(grid, token)
    page, row = _place_of(cache, slot)
    later_page, later_row = _place_of(cache, _slot_of(part.slots, later))
    for head in range(part.source.heads):
        prefetch_elements(head_at(part.source, later, head), head_dim_of(cache))
        prefetch_head(cache, later_page, head, later_row)
        if part.rope is None:
            write_head(cache, page, head, row, head_at(part.source, token, head), values)
        else:
            rope_into(values, head_at(part.source, token, head), cache.head_dim, part.rope, token)
            write_head(cache, page, head, row, values, values + cache.head_dim + WIDTH)


@routine
def _store(part: _Store | None, a: _Tokens, task: int, values: Ptr) -> None:
    if part is not None and (part.cache.nibbles == -2 or a.parity == 0):
        for token in task_rows(a.grid, task):
            if part.cache.nibbles != -2 or _slot_of(part.slots, token) & 1 == a.parity:
                _store_token(part, a.grid, token, values)


@Kernel
def rotate_and_store(a: _Tokens, task: int, scratch: Ptr) -> None:
    values = view(scratch, F32)
    if a.q is not None and a.q_rope is not None and a.parity == 0:
        for token in task_rows(a.grid, task):
            for head in range(a.q.heads):
                rope_in_place(head_at(a.q, token, head), a.q.head_dim, a.q_rope, token, values)
    _store(a.k, a, task, values)
    _store(a.v, a, task, values)
    _store(a.second_k, a, task, values)
    _store(a.second_v, a, task, values)


def _stores(k: Heads, v: Heads | None, rope: Rope | None, to: Destination | None) -> tuple[Any, Any]:
    if to is None:
        return None, None
    k_store = _Store(source=k, rope=rope, cache=pages_of(to.k_cache), slots=to.slots)
    v_store = v and _Store(source=v, rope=None, cache=pages_of(to.v_cache), slots=to.slots)
    return k_store, v_store


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    rotation: Rotation | None,
    first: Destination | None,
    second: Destination | None,
) -> None:
    shapes = [x.shape for x in (q, k, v) if x is not None]
    grid = Grid.of(shapes[0][0], sum([heads * head_dim for _, heads, head_dim in shapes]))
    q_rope = rotation and Rope.of(rotation, rotation.q_norm)
    k_rope = rotation and first and Rope.of(rotation, rotation.k_norm)
    k_heads = heads_of(k)
    v_heads = heads_of(v)
    k_store, v_store = _stores(k_heads, v_heads, k_rope, first)
    second_k, second_v = _stores(k_heads, v_heads, k_rope, second)
    stores = k_store, v_store, second_k, second_v
    head_dim = max([shape[2] for shape in shapes])
    for parity in range(1 + any(store and store.cache.nibbles == -2 for store in stores)):
        arguments = _Tokens(
            grid=grid,
            parity=parity,
            q=heads_of(q),
            q_rope=q_rope,
            k=k_store,
            v=v_store,
            second_k=second_k,
            second_v=second_v,
        )
        rotate_and_store.launch(grid.tasks, arguments, 8 * (head_dim + WIDTH))


class _Read(NamedTuple):
    grid: Grid
    cache: Pages
    slots: Buffer | None
    out: Heads


@Kernel
def read_tokens(a: _Read, task: int, scratch: Ptr) -> None:
    for token in task_rows(a.grid, task):
        slot = _slot_of(a.slots, token)
        if slot >= 0:
            later = row_to_prefetch(a.grid, token)
            page, row = _place_of(a.cache, slot)
            later_page, later_row = _place_of(a.cache, _slot_of(a.slots, later))
            for head in range(a.out.heads):
                prefetch_head(a.cache, later_page, head, later_row)
                prefetch_elements(head_at(a.out, later, head), head_dim_of(a.cache))
                read_head(head_at(a.out, token, head), WIDTH, a.cache, page, head, row, head_dim_of(a.cache))


def read_cache(cache: Cache, slots: torch.Tensor | None, out: torch.Tensor) -> None:
    tokens, heads, head_dim = out.shape
    grid = Grid.of(tokens, heads * head_dim)
    read_tokens.launch(grid.tasks, _Read(grid=grid, cache=pages_of(cache), slots=slots, out=heads_of(out)))
