"""Looks bytes up in a constant table of up to 16 entries, with one shuffle where the instruction set has it."""

from collections.abc import Sequence

from llvmlite import ir

from .arithmetic import where
from .dtypes import U8
from .lanes import full, join_lanes, split_lanes
from .vector import Vec, call, current_target, row_type

# By the feature that brings each, the widest first.
_SHUFFLES = {
    "avx512bw": "llvm.x86.avx512.pshuf.b.512",
    "avx2": "llvm.x86.avx2.pshuf.b",
    "neon": "llvm.aarch64.neon.tbl1.v16i8",
}


def _selected(table: Sequence[int], indices: Vec) -> Vec:
    """Chooses among the entries by one bit of the index after another."""
    if len(set(table)) == 1:
        return full(table[0], U8, indices.lanes)
    half = len(table) // 2
    return where((indices & half) == 0, _selected(table[:half], indices), _selected(table[half:], indices))


def look_up(table: Sequence[int], indices: Vec) -> Vec:
    """Returns the low byte of `table[index]`, for one row of uint8 indices. The table's length is a power of two."""
    if list(table) == list(range(len(table))):
        return indices
    entries = [entry & 0xFF for entry in table]
    target = current_target()
    lanes = 4 * target.lanes
    name = next((name for feature, name in _SHUFFLES.items() if feature in target.features), None)
    if name is None or indices.lanes % lanes:
        return _selected(entries, indices)
    kind = row_type(U8, lanes)
    repeated = ir.Constant(kind, entries * (lanes // len(entries)))  # x86 shuffles within each 16 bytes
    return join_lanes([Vec(U8, lanes, [call(name, kind, repeated, x.value)]) for x in split_lanes(indices, lanes)])
