"""`dot_bytes` on Arm: the indexed form of `sdot`, and the 2 x 8 by 8 x 2 matrix product `smmla` of i8mm.

A register of weights holds one step, which is a 32-bit word of four bytes, for each of four outputs. A register of
inputs holds four steps of one row. Unsigned weights are below 128, so the signed instructions serve them too.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from .dtypes import I8, I32
from .lanes import bitcast, full, join_lanes, join_rows, pinned, split_lanes, split_rows, take_lanes
from .memory import load, view
from .vector import Ptr, Vec, builder, call, current_target, joined, row_type, shuffle

_LANES = 4


def _multiply_add(instruction: str, total: Vec, a: Vec, b: Vec) -> Vec:
    operands = total.value, bitcast(a, I8).value, bitcast(b, I8).value
    result = call(f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", row_type(I32, _LANES), *operands)
    return pinned(Vec(I32, _LANES, [result]))


def _pick(a: Vec, b: Vec, lanes: Sequence[int]) -> Vec:
    """Returns these lanes of `a` and `b` side by side."""
    return Vec(a.dtype, len(lanes), [shuffle(a.value, b.value, lanes)])


def _load_steps(start: Ptr, first: int) -> Vec:
    return load(view(start, I32) + first, _LANES)


def _dot_by_lane(total: Vec, weights: Callable[[int], Vec], inputs: Sequence[Ptr], steps: int) -> Vec:
    """Multiplies with `sdot`, into which LLVM folds the broadcast of a lane. One load thus serves four steps."""
    sums = [split_lanes(row, _LANES) for row in split_rows(total)]
    for first in range(0, steps, _LANES):
        rows = [pinned(_load_steps(start, first)) for start in inputs]
        for lane in range(_LANES):
            words = [full(take_lanes(row, lane, 1), I32, _LANES) for row in rows]
            for column, w in enumerate(split_lanes(weights(first + lane), 4 * _LANES)):
                for row, x in enumerate(words):
                    sums[row][column] = _multiply_add("sdot", sums[row][column], w, x)
    return join_rows([join_lanes(row) for row in sums])


def _dot_by_blocks(lanes: int, weights: Callable[[int], Vec], inputs: Sequence[Ptr], steps: int, pins: bool) -> Vec:
    """Multiplies with `smmla`, from zero. Each register of sums is a block of two outputs by two rows.

    An operand has two steps for each of two outputs or rows, so both sides are interleaved on the way in. Steps 0 and 2
    go together, since 4-bit codes have them in the same bits: LLVM then interleaves once, before it unpacks them.
    """
    blocks = [[full(0, I32, _LANES)] * (lanes // 2) for _ in inputs[::2]]
    for first in range(0, steps, _LANES):
        rows = [_load_steps(start, first) for start in inputs]
        operands = [_unzip(rows, odd) for odd in (0, 1)]
        for output in range(0, lanes, _LANES):
            # These are asked for anew, so that only the words of four outputs are live. The rest is dead code.
            words = [take_lanes(bitcast(weights(first + step), I32), output, _LANES) for step in range(_LANES)]
            if pins:  # or LLVM would interleave each of two bit planes
                words = [pinned(word) for word in words]
            for odd in (0, 1):
                columns = split_lanes(_pick(words[odd], words[odd + 2], (0, 4, 1, 5, 2, 6, 3, 7)), _LANES)
                for column, w in enumerate(columns, output // 2):
                    for pair, x in enumerate(operands[odd]):
                        blocks[pair][column] = _multiply_add("smmla", blocks[pair][column], w, x)
    return join_rows([join_lanes(_unzip(pair, odd)) for pair in blocks for odd in (0, 1)])


def _unzip(registers: Sequence[Vec], odd: int) -> list[Vec]:
    """Returns the even or the odd lanes of these registers, in half as many."""
    pairs = zip(registers[::2], registers[1::2], strict=True)
    return [pinned(_pick(*pair, range(odd, 2 * _LANES, 2))) for pair in pairs]


def _is_known_zero(x: Vec) -> ir.Value:
    """Returns a flag that the optimiser turns into a constant: true if it has proved all of `x` to be zero."""
    emit = builder()
    any_bits = x.parts[0]
    for part in x.parts[1:]:
        any_bits = emit.or_(any_bits, part)
    word = call(f"llvm.vector.reduce.or.v{x.lanes}i32", I32.llvm, any_bits)
    known = call("llvm.is.constant.i32", ir.IntType(1), word)
    return emit.and_(known, emit.icmp_unsigned("==", word, I32.llvm(0)))


def dot_bytes_neon(total: Vec, weights: Callable[[int], Vec], inputs: Sequence[Ptr], steps: int, pins: bool) -> Vec:
    """Does `dot_bytes`, with `smmla` where that takes fewer instructions than `sdot`. The sums are the same.

    `smmla` halves the products but adds shuffles. It gains only with four rows to share the shuffles of the weights,
    eight steps to share those of the sums, and sums that start at zero, so that they are shuffled only once.
    With `pins`, weights are unpacked before they are shuffled.
    """
    assert steps % _LANES == 0
    if current_target().byte_dot != "smmla" or total.rows % 4 or steps < 8:
        return _dot_by_lane(total, weights, inputs, steps)
    emit = builder()
    with emit.if_else(_is_known_zero(total)) as (fresh, carried):
        with fresh:
            arrivals = [(_dot_by_blocks(total.lanes, weights, inputs, steps, pins), emit.block)]
        with carried:
            arrivals.append((_dot_by_lane(total, weights, inputs, steps), emit.block))
    rows = [joined(I32, total.lanes, [(x.parts[row], block) for x, block in arrivals]) for row in range(total.rows)]
    # Without a barrier here, LLVM moves the loads that follow up into the branches, where they crowd out the sums.
    return join_rows([join_lanes([pinned(part) for part in split_lanes(row, _LANES)]) for row in rows])
