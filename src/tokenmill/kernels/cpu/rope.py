"""Rotary position embedding, with a norm of the head before or after it."""

from typing import Any, NamedTuple

from ...formats import Norm, Rotation
from .norm import Normalizer, normalize_row
from .rows import WIDTH, Rows, convert_row, row_at
from .simd import Buffer, Ptr, fma, inline, iota, load_part, store_part, swap_pairs, where


class Turn(NamedTuple):
    """`Rotation` as a kernel sees it, for either the queries or the keys."""

    cos: Rows
    sin: Rows
    cos_table_stride: int
    sin_table_stride: int
    positions: Buffer
    tables: Buffer | None
    width: int
    interleaved: bool
    norm: Normalizer | None
    norm_last: bool

    @classmethod
    def of(cls, rotation: Rotation, norm: Norm | None) -> Any:
        cos, sin, positions, tables, interleaved, _, _, norm_last = rotation
        rows = (Rows(cos, cos.stride(-2)), Rows(sin, sin.stride(-2)))
        strides = (cos.stride(0), sin.stride(0))
        return cls(
            *rows, *strides, positions, tables, cos.shape[-1], interleaved, norm and Normalizer(*norm), norm_last
        )


@inline
def _rotate(x: Ptr, turn: Turn, token: int) -> None:
    """The two columns of a pair each take their own entry of the tables."""
    position = turn.positions[token]
    cos = row_at(turn.cos, position)
    sin = row_at(turn.sin, position)
    if turn.tables is not None:
        cos = cos + turn.tables[token] * turn.cos_table_stride
        sin = sin + turn.tables[token] * turn.sin_table_stride
    if turn.interleaved:
        for i in range(0, turn.width, WIDTH):
            left = turn.width - i
            pairs = load_part(x + i, WIDTH, left)
            turned = swap_pairs(pairs) * where((iota(WIDTH) & 1) == 0, -1.0, 1.0) * load_part(sin + i, WIDTH, left)
            store_part(x + i, fma(pairs, load_part(cos + i, WIDTH, left), turned), left)
        return
    half = turn.width // 2
    for i in range(0, half, WIDTH):
        j = half + i
        left = half - i
        low = load_part(x + i, WIDTH, left)
        high = load_part(x + j, WIDTH, left)
        store_part(x + i, fma(low, load_part(cos + i, WIDTH, left), -high * load_part(sin + i, WIDTH, left)), left)
        store_part(x + j, fma(high, load_part(cos + j, WIDTH, left), low * load_part(sin + j, WIDTH, left)), left)


@inline
def turned_copy(values: Ptr, x: Ptr, size: int, turn: Turn, token: int) -> None:
    """Fills float32 `values`, which have a vector to spare, with a head as the cache should hold it."""
    convert_row(values, x, size)
    if turn.norm is not None and not turn.norm_last:
        normalize_row(turn.norm, values, size)
    _rotate(values, turn, token)
    if turn.norm is not None and turn.norm_last:
        normalize_row(turn.norm, values, size)


@inline
def turn_in_place(x: Ptr, size: int, turn: Turn, token: int, values: Ptr) -> None:
    if turn.norm is None:
        _rotate(x, turn, token)
    else:
        turned_copy(values, x, size, turn, token)
        convert_row(x, values, size)
