"""Writing tokens to a paged cache, with the rotation or without, and reading them back.

One launch serves queries, keys and values: each has its own range of programs, and a tile's rows are its heads.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...formats import Cache, Destination, Norm, QuantizedTensor, Rotation
from .codec import Pages, pages_of, read_tokens, write_tokens
from .norm import Norming, normalized, norming
from .runtime import Tiling, View, fetch, launch, load, store, tile_of, tiling, view


class _Turn(NamedTuple):
    cos: View  # [tables, positions, width]
    sin: View
    positions: View
    tables: View | None
    norm: Norming | None
    WIDTH: Any
    INTERLEAVED: Any
    NORM_LAST: Any


class _Target(NamedTuple):
    cache: Pages
    slots: View | None


class _Heads(NamedTuple):
    """Queries, keys or values [tokens, heads, size], and what becomes of them."""

    x: View
    heads: int
    tiles: Tiling
    first_program: int
    programs: int
    turn: _Turn | None
    first: _Target | None  # without one, they are written back
    second: _Target | None


@triton.jit
def _read(part: _Heads, token: tl.tensor, head: tl.tensor, channels: tl.tensor, held: tl.tensor) -> tl.tensor:
    """`channels` is any order of them all."""
    x = load(part.x, (token, head, channels), held & (channels < part.tiles.width))
    if part.turn is not None and part.turn.norm is not None and not part.turn.NORM_LAST:
        x = normalized(x, part.turn.norm, channels, part.tiles.width)
    return x


@triton.jit
def _rotated(part: _Heads, x: tl.tensor, token: tl.tensor, head: tl.tensor, held: tl.tensor) -> tl.tensor:
    channels = tl.arange(0, part.tiles.WIDTH)[None, :]
    turning = channels < part.turn.WIDTH
    if part.turn.INTERLEAVED:
        leads = channels % 2 == 0
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        partner = tl.interleave(odd, even)
    else:
        leads = channels < part.turn.WIDTH // 2
        if part.turn.WIDTH == part.tiles.WIDTH:  # in this form, the compiler sees that the halves are contiguous
            others = (channels + part.turn.WIDTH // 2) % part.turn.WIDTH
        else:
            others = tl.where(turning, (channels + part.turn.WIDTH // 2) % part.turn.WIDTH, channels)
        partner = _read(part, token, head, others, held)
    table = 0 if part.turn.tables is None else fetch(part.turn.tables, (token,), held)
    place = table, fetch(part.turn.positions, (token,), held), channels
    cos = load(part.turn.cos, place, held & turning)
    sin = load(part.turn.sin, place, held & turning)
    x = tl.where(turning, x * cos + tl.where(leads, -partner, partner) * sin, x)
    if part.turn.norm is not None and part.turn.NORM_LAST:
        x = normalized(x, part.turn.norm, channels, part.tiles.width)
    return x


@triton.jit
def _write(to: _Target, x: tl.tensor, token: tl.tensor, head: tl.tensor, held: tl.tensor, ODD: tl.constexpr) -> None:
    slot = token if to.slots is None else fetch(to.slots, (token,), held)
    if to.cache.NIBBLES == -2:
        held = held & (slot % 2 == ODD)
    if to.cache.NIBBLES == -2 or not ODD:
        write_tokens(to.cache, slot // to.cache.rows, head, slot % to.cache.rows, x, held & (slot >= 0))


@triton.jit
def _work_on(part: _Heads, ODD: tl.constexpr) -> None:
    program = tl.program_id(0) - part.first_program
    if (program >= 0) & (program < part.programs):
        each, channels, held, inside = tile_of(part.tiles, program)
        token = each // part.heads
        head = each % part.heads
        x = _read(part, token, head, tl.arange(0, part.tiles.WIDTH)[None, :], held)
        if part.turn is not None:
            x = _rotated(part, x, token, head, held)
        if part.first is None:
            tl.debug_barrier()  # other threads read these channels as their partners
            store(part.x, (token, head, channels), x, held & inside)
        else:
            _write(part.first, x, token, head, held, ODD)
        if part.second is not None:
            _write(part.second, x, token, head, held, ODD)


@triton.jit
def _rope_and_store(parts: tl.tuple, ODD: tl.constexpr) -> None:
    for index in tl.static_range(len(parts)):
        _work_on(parts[index], ODD)


def _turn(rotation: Rotation, norm: Norm | None) -> _Turn:
    cos, sin, positions, tables, interleaved, _, _, norm_last = rotation
    constants = map(tl.constexpr, (cos.shape[-1], interleaved, norm_last))
    return _Turn(view(cos, 3), view(sin, 3), view(positions), view(tables), norming(norm), *constants)


def rope_and_store(
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    rotation: Rotation | None,
    first: Destination | None,
    second: Destination | None,
) -> None:
    destinations = [to for to in (first, second) if to is not None]
    turns = [None, None] if rotation is None else [_turn(rotation, n) for n in (rotation.q_norm, rotation.k_norm)]
    caches = [[(to.k_cache, to.slots) for to in destinations], [(to.v_cache, to.slots) for to in destinations]]
    parts: list[_Heads] = []
    programs = 0
    for x, turn, written in zip((q, k, v), (*turns, None), ([], *caches), strict=True):
        if x is not None and x.numel():
            tiles = tiling(x.shape[0] * x.shape[1], x.shape[2], whole_rows=True, at_least=2)
            targets = [_Target(pages_of(cache), view(slots)) for cache, slots in written if cache is not None]
            parts.append(_Heads(view(x), x.shape[1], tiles, programs, *tiles.grid, turn, *[*targets, None, None][:2]))
            programs += tiles.grid[0]
    warps = max((part.tiles.warps for part in parts), default=4)
    launch(_rope_and_store, (programs,), tuple(parts), 0, warps=warps)
    if any(isinstance(cache, QuantizedTensor) and cache.nibbles == -2 for written in caches for cache, _ in written):
        launch(_rope_and_store, (programs,), tuple(part for part in parts if part.first), 1, warps=warps)


@triton.jit
def _read_cache(tiles: Tiling, cache: Pages, heads: tl.tensor, slots: View | None, out: View) -> None:
    each, channels, held, inside = tile_of(tiles, tl.program_id(0))
    token = each // heads
    head = each % heads
    slot = token if slots is None else fetch(slots, (token,), held)
    held = held & (slot >= 0)
    x = read_tokens(cache, slot // cache.rows, head, slot % cache.rows, held)
    store(out, (token, head, channels), x, held & inside)


def read_cache(cache: Cache, slots: torch.Tensor | None, out: torch.Tensor) -> None:
    tokens, heads, size = out.shape
    tiles = tiling(tokens * heads, size, whole_rows=True, at_least=2)
    launch(_read_cache, tiles.grid, tiles, pages_of(cache), heads, view(slots), view(out), warps=tiles.warps)
