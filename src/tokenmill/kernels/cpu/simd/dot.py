"""Dot products within a lane, in each instruction set: of bytes, for quantised weights, and of bfloat16 pairs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from ....runtime.isa import Target
from .arithmetic import absolute, where
from .dtypes import F32, I8, I16, I32, U8, DType
from .lanes import bitcast, full, join_lanes, join_rows, pinned, split_lanes, split_rows, take_lanes
from .memory import load, view
from .neon import dot_bytes_neon
from .vector import Ptr, Vec, builder, call, current_target, elementwise, row_type


def dot_offset(target: Target, signed: bool) -> int:
    """Returns what `dot_bytes` adds to each weight. VNNI takes unsigned weights, so signed ones are shifted."""
    return 128 if signed and target.byte_dot == "vnni" else 0


def unsigned_dot_bits(target: Target) -> int:
    """Returns how many bits the unsigned weights of `dot_bytes` may have."""
    return 8 if target.byte_dot == "vnni" else 7


def sums_in_pairs(target: Target) -> bool:
    """Whether `dot_bytes` goes through 16-bit sums of two products, so that it takes a `Widening`."""
    return target.byte_dot in ("maddubs", "plain")


def dots_any_byte(target: Target, signed: bool) -> bool:
    """Whether `dot_bytes` also takes inputs of -128."""
    return not signed or target.byte_dot in ("vnni", "sdot", "smmla")


def dot_pairs(a: Vec, b: Vec, total: Vec) -> Vec:
    """Returns total + a.low * b.low + a.high * b.high, for registers whose 32-bit lanes each hold two bfloat16.

    Only for targets with `pair_dot`. Subnormal numbers count as zero.
    """

    def emit(*operands: ir.Value) -> ir.Value:  # llvmlite has no bfloat16 type for the intrinsic to take
        kind = ir.FunctionType(operands[0].type, [x.type for x in operands])
        return builder().asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, False)

    return elementwise(emit, total, bitcast(a, F32), bitcast(b, F32))


def add_outer(
    total: Vec, row: Callable[[int], Vec], column: Callable[[int], Vec], multiply_add: Callable[..., Vec]
) -> Vec:
    """Adds the outer product of `row(i)`, each one element, and `column(j)`, each one register, to `total`.

    Only the factors of the shorter side stay in registers. All of them would not fit beside the sums.
    """
    lanes = current_target().lanes
    sums = [split_lanes(part, lanes) for part in split_rows(total)]
    rows = functools.cache(lambda i: full(element := row(i), element.dtype, lanes))
    columns = functools.cache(column)
    places = list(itertools.product(range(total.rows), range(len(sums[0]))))
    for i, j in places if total.rows >= len(sums[0]) else sorted(places, key=lambda place: place[1]):
        sums[i][j] = pinned(multiply_add(rows(i), columns(j), sums[i][j]))
    return join_rows([join_lanes(part) for part in sums])


class Widening(NamedTuple):
    """How 16-bit sums become 32-bit ones. That step is a multiplication anyway, so it applies factors for nothing."""

    run: int  # steps between two widenings. Their sums may wrap around on the way, but must end in 16 bits
    factors: Vec | None = None  # int32 lanes, each with its int16 factor in both halves
    starts: Sequence[Ptr] = ()  # for each row, the two int16 at which each run's sums start, as one int32


def dot_bytes(
    total: Vec,
    weights: Callable[[int], Vec],
    inputs: Sequence[Ptr],
    steps: int,
    bits: int,
    widening: Widening | None = None,
    staged: bool = False,
) -> Vec:
    """Adds products of bytes, four to a lane and a step, to the int32 tile `total` [rows, lanes]. Exact.

    `weights(step)` gives [1, 4 * lanes] bytes: int8, for which `bits` is 8, or uint8 below 2^bits. If they are
    `staged`, it only loads them, and unpacks nothing. Where the target `sums_in_pairs`, uint8 of 8 bits need inputs
    whose pairs have opposite signs.
    `inputs` points to each row's 4 * steps signed bytes, none of which is -128. `steps` is a multiple of 4.
    """
    target = current_target()
    if target.byte_dot in ("sdot", "smmla"):
        return dot_bytes_neon(total, weights, inputs, steps, pins=bits != 4 and not staged)
    lanes = min(total.lanes, target.lanes)
    lowering = _LOWERINGS[target.byte_dot]
    # By default, sums of two products wait in 16-bit lanes for as many steps as cannot overflow there.
    run, factors, starts = widening or Widening(run=min(steps, 1 << max(7 - bits, 0)))
    totals = [split_lanes(row, lanes) for row in split_rows(total)]
    waiting: dict[tuple[int, int], Vec] = {}
    for step in range(steps):
        columns = split_lanes(weights(step), 4 * lanes)
        for row, start in enumerate(inputs):
            x = bitcast(full(load(view(start, I32) + step, 1), I32, lanes), I8)
            for column, w in enumerate(columns):
                result = lowering(totals[row][column], w, x)
                if result.dtype == I16:
                    pairs = result + waiting[row, column] if step % run else result
                    if starts and not step % run:
                        pairs += bitcast(full(load(starts[row] + step // run, 1), I32, lanes), I16)
                    if (step + 1) % run:
                        waiting[row, column] = pinned(pairs)
                        continue
                    factor = None if factors is None else take_lanes(factors, column * lanes, lanes)
                    result = totals[row][column] + _add_pairs(pairs, factor)
                totals[row][column] = pinned(result)
    return join_rows([join_lanes(row) for row in totals])


def _instruction(name: str, dtype: DType, lanes: int, *operands: Vec) -> Vec:
    return Vec(dtype, lanes, [call(name, row_type(dtype, lanes), *(x.value for x in operands))])


def _maddubs(total: Vec, w: Vec, x: Vec) -> Vec:
    wide = total.lanes == 16
    if w.dtype == I8:
        # Moving w's sign to x leaves |w| <= 128 and |x| <= 127, so a sum of two products cannot saturate.
        x = where(w < 0, -x, x) if wide else _instruction("llvm.x86.avx2.psign.b", I8, 32, x, w)
        w = absolute(w)
    name = "llvm.x86.avx512.pmaddubs.w.512" if wide else "llvm.x86.avx2.pmadd.ub.sw"
    return _instruction(name, I16, 2 * total.lanes, w, x)


def _add_pairs(pairs: Vec, factors: Vec | None) -> Vec:
    lanes = pairs.lanes // 2
    if current_target().byte_dot == "maddubs":
        name = "llvm.x86.avx512.pmaddw.d.512" if lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        by = full(1, I16, pairs.lanes) if factors is None else bitcast(factors, I16)
        return _instruction(name, I32, lanes, pairs, by)
    both = bitcast(pairs, I32)
    sums = (both << 16 >> 16) + (both >> 16)
    return sums if factors is None else sums * (factors >> 16)


def _vnni(total: Vec, w: Vec, x: Vec) -> Vec:
    w = bitcast(w, U8) ^ dot_offset(current_target(), w.dtype == I8)
    name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
    return _instruction(name, I32, total.lanes, total, bitcast(w, I32), bitcast(x, I32))


def _plain(total: Vec, w: Vec, x: Vec) -> Vec:
    w = bitcast(w, I16)
    x = bitcast(x, I16)
    return (w << 8 >> 8) * (x << 8 >> 8) + (w >> 8) * (x >> 8)


# Each returns either the new int32 total or 16-bit sums of two products.
_LOWERINGS = {"maddubs": _maddubs, "vnni": _vnni, "plain": _plain}
