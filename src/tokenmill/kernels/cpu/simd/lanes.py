"""Makes tiles, and shuffles elements between lanes and rows."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from .dtypes import I32, DType
from .markers import primitive
from .vector import Operand, Scalar, Vec, as_vec, broadcast_row, builder, current_target, row_type, shuffle

# The constraints of inline assembly whose result is in the vector register of its operand, by instruction set.
_SAME_REGISTER = {"avx2": "=v,0", "neon": "=w,0"}


@primitive
def full(element: Operand, dtype: DType, lanes: int, rows: int = 1) -> Vec:
    source = as_vec(element, dtype)
    return Vec(dtype, lanes, [broadcast_row(source, row, lanes) for row in range(rows)])


@primitive
def iota(lanes: int) -> Vec:
    """Returns 0, 1, 2 and so on, as int32."""
    return Vec(I32, lanes, [ir.Constant(row_type(I32, lanes), list(range(lanes)))])


@primitive
def item(x: Vec) -> Any:
    """Returns a one-element tile as a number."""
    return Scalar(x)


@primitive
def bitcast(x: Vec, dtype: DType) -> Vec:
    lanes = x.lanes * x.dtype.bits // dtype.bits
    return Vec(dtype, lanes, [builder().bitcast(part, row_type(dtype, lanes)) for part in x.parts])


@primitive
def take_lanes(x: Vec, start: int, count: int, step: int = 1) -> Vec:
    return Vec(x.dtype, count, [shuffle(part, part, range(start, start + count * step, step)) for part in x.parts])


@primitive
def swap_pairs(x: Vec, distance: int = 1) -> Vec:
    """Exchanges lanes that are a power of two apart."""
    return Vec(
        x.dtype, x.lanes, [shuffle(part, part, [lane ^ distance for lane in range(x.lanes)]) for part in x.parts]
    )


def register_lanes() -> int:
    """Returns the number of 32-bit lanes in a register of the target that is being compiled for."""
    return current_target().lanes


def pinned(x: Vec) -> Vec:
    """Returns `x` through an optimisation barrier, so it is computed here. Its rows must each fill one register.

    Left alone, LLVM regroups sums and gathers loads, which makes too many values live at once and spills them.
    """
    features = current_target().features
    constraint = next((text for feature, text in _SAME_REGISTER.items() if feature in features), None)
    if constraint is None:
        return x
    kind = ir.FunctionType(x.parts[0].type, [x.parts[0].type])
    return Vec(x.dtype, x.lanes, [builder().asm(kind, "", constraint, [part], side_effect=True) for part in x.parts])


def split_lanes(x: Vec, lanes: int) -> list[Vec]:
    return [take_lanes(x, start, lanes) for start in range(0, x.lanes, lanes)]


def join_lanes(pieces: Sequence[Vec]) -> Vec:
    """Sets tiles of one shape side by side. Their number is a power of two."""
    if len(pieces) == 1:
        return pieces[0]
    left = join_lanes(pieces[: len(pieces) // 2])
    right = join_lanes(pieces[len(pieces) // 2 :])
    joined = [shuffle(a, b, range(2 * left.lanes)) for a, b in zip(left.parts, right.parts, strict=True)]
    return Vec(left.dtype, 2 * left.lanes, joined)


def split_rows(x: Vec) -> list[Vec]:
    return [Vec(x.dtype, x.lanes, [part]) for part in x.parts]


def join_rows(pieces: Sequence[Vec]) -> Vec:
    return Vec(pieces[0].dtype, pieces[0].lanes, [part for piece in pieces for part in piece.parts])


def reduce_lanes(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Reduces each row to one lane by a tree of halves, whose order is the same on every target."""
    while x.lanes > 1:
        x = combine(*split_lanes(x, x.lanes // 2))
    return x


@primitive
def transpose(x: Vec) -> Vec:
    """Transposes a square tile of 32-bit elements.

    The first two rounds stay within 128-bit quarters, where shuffles are cheap, and the rest move whole quarters.
    """
    size = x.lanes
    rows = list(x.parts)

    def exchange(distance: int, pick: Callable[[int, int], int]) -> None:
        for top in range(size):
            if not top & distance:
                a = rows[top]
                b = rows[top + distance]
                rows[top], rows[top + distance] = (
                    shuffle(a, b, [pick(i, half) for i in range(size)]) for half in (0, 1)
                )

    def interleave(lane: int, half: int) -> int:
        return (lane & 1) * size + (lane & ~3) + 2 * half + (lane >> 1 & 1)

    exchange(2, interleave)
    exchange(1, interleave)
    for distance in (d for d in (4, 8) if d < size):
        exchange(distance, lambda i, half, d=distance: bool(i & d) * size + (i & ~d) + half * d)  # type: ignore[misc]
    return Vec(x.dtype, size, rows)
