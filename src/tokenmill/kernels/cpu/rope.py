"""Rotary position embedding (RoPE), with an optional norm of each head (QK-norm) before or after it."""

from typing import Any, NamedTuple

from ...formats import Norm, Rotation
from .norm import Normalizer, normalize_row
from .rows import WIDTH, Rows, convert_row, row_at
from .simd import Buffer, Ptr, fma, inline, iota, load_part, store_part, swap_pairs, where


class Rope(NamedTuple):
    """The kernel's view of a `Rotation`, for either the queries or the keys."""

    cos: Rows
    sin: Rows
    cos_table_stride: int
    sin_table_stride: int
    positions: Buffer
    tables: Buffer | None
    rotary_dim: int
    interleaved: bool
    norm: Normalizer | None
    norm_last: bool

    @classmethod
    def of(cls, rotation: Rotation, norm: Norm | None) -> Any:
        cos = rotation.cos
        sin = rotation.sin
        return cls(
            cos=Rows(cos, cos.stride(-2)),
            sin=Rows(sin, sin.stride(-2)),
            cos_table_stride=cos.stride(0),
            sin_table_stride=sin.stride(0),
            positions=rotation.positions,
            tables=rotation.tables,
            rotary_dim=cos.shape[-1],
            interleaved=rotation.interleaved,
            norm=norm and Normalizer.of(norm),
            norm_last=rotation.norm_last,
        )


@inline
def _rotate(x: Ptr, rope: Rope, token: int) -> None:
    """Rotates one head in place, in interleaved pairs (GPT-J style) or in halves (NeoX style).

    The two channels of a pair each take their own entry of the tables.
    """
    position = rope.positions[token]
    cos = row_at(rope.cos, position)
    sin = row_at(rope.sin, position)
    if rope.tables is not None:
        cos = cos + rope.tables[token] * rope.cos_table_stride
        sin = sin + rope.tables[token] * rope.sin_table_stride
    if rope.interleaved:
        for i in range(0, rope.rotary_dim, WIDTH):
            left = rope.rotary_dim - i
            pairs = load_part(x + i, WIDTH, left)
            rotated = swap_pairs(pairs) * where((iota(WIDTH) & 1) == 0, -1.0, 1.0) * load_part(sin + i, WIDTH, left)
            store_part(x + i, fma(pairs, load_part(cos + i, WIDTH, left), rotated), left)
        return
    half = rope.rotary_dim // 2
    for i in range(0, half, WIDTH):
        j = half + i
        left = half - i
        low = load_part(x + i, WIDTH, left)
        high = load_part(x + j, WIDTH, left)
        store_part(x + i, fma(low, load_part(cos + i, WIDTH, left), -high * load_part(sin + i, WIDTH, left)), left)
        store_part(x + j, fma(high, load_part(cos + j, WIDTH, left), low * load_part(sin + j, WIDTH, left)), left)


@inline
def rope_into(values: Ptr, x: Ptr, head_dim: int, rope: Rope, token: int) -> None:
    """Writes the normed and rotated head `x` into float32 `values`, which must have a vector to spare."""
    convert_row(values, x, head_dim)
    if rope.norm is not None and not rope.norm_last:
        normalize_row(rope.norm, values, head_dim)
    _rotate(values, rope, token)
    if rope.norm is not None and rope.norm_last:
        normalize_row(rope.norm, values, head_dim)


@inline
def rope_in_place(x: Ptr, head_dim: int, rope: Rope, token: int, values: Ptr) -> None:
    if rope.norm is None:
        _rotate(x, rope, token)
    else:
        rope_into(values, x, head_dim, rope, token)
        convert_row(x, values, head_dim)
