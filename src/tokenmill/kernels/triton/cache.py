"""Writes tokens to a paged KV cache by their slot mapping, fused with RoPE, and reads them back.

One launch serves queries, keys and values: each has its own range of programs, and a tile's rows are its heads.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Cache, Destination, Norm, QuantizedTensor, Rotation
from .codec import Pages, pages_of, read_tokens, write_tokens
from .norm import Normalizer, normalized, normalizer_of
from .runtime import Tiling, View, count_of, launch, load, load_raw, store, tile_of, tiling, varying, view


class _Rope(NamedTuple):
    cos: View  # [tables, positions, width]
    sin: View
    positions: View
    tables: View | None
    norm: Normalizer | None
    ROTARY_DIM: Any
    INTERLEAVED: Any
    NORM_LAST: Any


class _Target(NamedTuple):
    cache: Pages
    slots: View | None


class _Heads(NamedTuple):
    """Queries, keys or values [tokens, heads, head_dim], with their RoPE and their destinations."""

    x: View
    heads: int
    tiles: Tiling
    first_program: int  # this and the next as `varying` passes them
    programs: int
    rope: _Rope | None
    first: _Target | None  # without one, they are written back
    second: _Target | None


@triton.jit
def _read(part: _Heads, token: tl.tensor, head: tl.tensor, channels: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    """Loads heads and applies a QK-norm that precedes RoPE. `channels` is any permutation of all channels."""
    x = load(part.x, (token, head, channels), row_mask & (channels < part.tiles.width))
    if part.rope is not None and part.rope.norm is not None and not part.rope.NORM_LAST:
        x = normalized(x, part.rope.norm, channels, part.tiles.width)
    return x


@triton.jit
def _rotated(part: _Heads, x: tl.tensor, token: tl.tensor, head: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, part.tiles.BLOCK_N)[None, :]
    rotary_mask = channels < part.rope.ROTARY_DIM
    if part.rope.INTERLEAVED:
        leads = channels % 2 == 0
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        partner = tl.interleave(odd, even)
    else:
        leads = channels < part.rope.ROTARY_DIM // 2
        if part.rope.ROTARY_DIM == part.tiles.BLOCK_N:  # the compiler then sees that the halves are contiguous
            others = (channels + part.rope.ROTARY_DIM // 2) % part.rope.ROTARY_DIM
        else:
            others = tl.where(rotary_mask, (channels + part.rope.ROTARY_DIM // 2) % part.rope.ROTARY_DIM, channels)
        partner = _read(part, token, head, others, row_mask)
    table = 0 if part.rope.tables is None else load_raw(part.rope.tables, (token,), row_mask)
    place = table, load_raw(part.rope.positions, (token,), row_mask), channels
    cos = load(part.rope.cos, place, row_mask & rotary_mask)
    sin = load(part.rope.sin, place, row_mask & rotary_mask)
    x = tl.where(rotary_mask, x * cos + tl.where(leads, -partner, partner) * sin, x)
    if part.rope.norm is not None and part.rope.NORM_LAST:
        x = normalized(x, part.rope.norm, channels, part.tiles.width)
    return x


@triton.jit
def _write(
    to: _Target, x: tl.tensor, token: tl.tensor, head: tl.tensor, row_mask: tl.tensor, ODD: tl.constexpr
) -> None:
    slot = token if to.slots is None else load_raw(to.slots, (token,), row_mask)
    if to.cache.NIBBLES == -2:
        row_mask = row_mask & (slot % 2 == ODD)
    if to.cache.NIBBLES == -2 or not ODD:
        write_tokens(
            to.cache,
            slot // count_of(to.cache.page_size),
            head,
            slot % count_of(to.cache.page_size),
            x,
            row_mask & (slot >= 0),
        )


@triton.jit
def _process_heads(part: _Heads, ODD: tl.constexpr) -> None:
    program = tl.program_id(0) - count_of(part.first_program)
    if (program >= 0) & (program < count_of(part.programs)):
        each, channels, row_mask, col_mask = tile_of(part.tiles, program)
        token = each // part.heads
        head = each % part.heads
        x = _read(part, token, head, tl.arange(0, part.tiles.BLOCK_N)[None, :], row_mask)
        if part.rope is not None:
            x = _rotated(part, x, token, head, row_mask)
        if part.first is None:
            tl.debug_barrier()  # other threads read these channels as their partners
            store(part.x, (token, head, channels), x, row_mask & col_mask)
        else:
            _write(part.first, x, token, head, row_mask, ODD)
        if part.second is not None:
            _write(part.second, x, token, head, row_mask, ODD)


@triton.jit
def _rope_and_store(parts: tl.tuple, ODD: tl.constexpr) -> None:
    for index in tl.static_range(len(parts)):
        _process_heads(parts[index], ODD)


def _rope_of(rotation: Rotation, norm: Norm | None) -> _Rope:
    return _Rope(
        cos=view(rotation.cos, 3),
        sin=view(rotation.sin, 3),
        positions=view(rotation.positions),
        tables=view(rotation.tables),
        norm=normalizer_of(norm),
        ROTARY_DIM=tl.constexpr(rotation.cos.shape[-1]),
        INTERLEAVED=tl.constexpr(rotation.interleaved),
        NORM_LAST=tl.constexpr(rotation.norm_last),
    )


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    rotation: Rotation | None,
    first: Destination | None,
    second: Destination | None,
) -> None:
    destinations = [to for to in (first, second) if to is not None]
    ropes = [None, None] if rotation is None else [_rope_of(rotation, n) for n in (rotation.q_norm, rotation.k_norm)]
    caches = [[(to.k_cache, to.slots) for to in destinations], [(to.v_cache, to.slots) for to in destinations]]
    parts: list[_Heads] = []
    programs = 0
    for x, rope, written in zip((q, k, v), (*ropes, None), ([], *caches), strict=True):
        if x is not None and x.numel():
            tiles = tiling(x.shape[0] * x.shape[1], x.shape[2], whole_rows=True, at_least=2)
            targets = [_Target(pages_of(cache), view(slots)) for cache, slots in written if cache is not None]
            part = _Heads(
                x=view(x),
                heads=x.shape[1],
                tiles=tiles,
                first_program=varying(programs),
                programs=varying(tiles.grid[0]),
                rope=rope,
                first=targets[0] if targets else None,
                second=targets[1] if len(targets) > 1 else None,
            )
            parts.append(part)
            programs += tiles.grid[0]
    warps = max((part.tiles.warps for part in parts), default=4)
    launch(_rope_and_store, (programs,), tuple(parts), 0, warps=warps)
    if any(isinstance(cache, QuantizedTensor) and cache.nibbles == -2 for written in caches for cache, _ in written):
        launch(_rope_and_store, (programs,), tuple(part for part in parts if part.first), 1, warps=warps)


@triton.jit
def _read_cache(tiles: Tiling, cache: Pages, heads: tl.tensor, slots: View | None, out: View) -> None:
    each, channels, row_mask, col_mask = tile_of(tiles, tl.program_id(0))
    token = each // heads
    head = each % heads
    slot = token if slots is None else load_raw(slots, (token,), row_mask)
    row_mask = row_mask & (slot >= 0)
    x = read_tokens(cache, slot // count_of(cache.page_size), head, slot % count_of(cache.page_size), row_mask)
    store(out, (token, head, channels), x, row_mask & col_mask)


def read_cache(cache: Cache, slots: torch.Tensor | None, out: torch.Tensor) -> None:
    tokens, heads, head_dim = out.shape
    tiles = tiling(tokens * heads, head_dim, whole_rows=True, at_least=2)
    launch(_read_cache, tiles.grid, tiles, pages_of(cache), heads, view(slots), view(out), warps=tiles.warps)
