"""Stages int8 activations for `super_block_tile`, with the terms that every panel of weights would otherwise work out.

A staged row has one record for each super-block: its codes, then any starts, then any sums, and then its scale.
"""

import functools
from dataclasses import dataclass

from ....formats import WeightFormat
from ..simd import (
    F32,
    I16,
    I32,
    Ptr,
    Target,
    Vec,
    bitcast,
    cast,
    dot_offset,
    inline,
    load,
    primitive,
    store,
    take_lanes,
    unsigned_dot_bits,
    view,
)
from .decoding import dot_form

_TERM_BYTES = 4


@dataclass(frozen=True)
class BlockRecord:
    """What the record of a super-block holds, and at which bytes."""

    block: int
    group: int
    folded_bits: int  # if not 0, level * sub-scale is multiplied as an unsigned byte of so many bits
    excess: int  # by how much each byte that is multiplied exceeds the weight that it stands for
    has_sums: bool  # float32: each group's sum of codes, which multiplies the weights' minimums

    @property
    def inputs_per_start(self) -> int:
        """A start is the int32 -excess * the sum of so many codes. Dot products that begin there cancel the excess."""
        return self.block if self.folded_bits else self.group

    @property
    def starts_at(self) -> int:
        return self.block

    @property
    def sums_at(self) -> int:
        return self.starts_at + _TERM_BYTES * (self.block // self.inputs_per_start if self.excess else 0)

    @property
    def scale_at(self) -> int:
        return self.sums_at + _TERM_BYTES * (self.block // self.group if self.has_sums else 0)

    @property
    def size(self) -> int:
        return self.scale_at + _TERM_BYTES


@functools.cache
def record_for(format: WeightFormat, target: Target) -> BlockRecord:
    """Sub-scales are folded into the codes where the target's dot product takes the resulting bytes."""
    form = dot_form(format, target)
    folded_bits = 0
    excess = form.zero + dot_offset(target, form.signed)
    if (values := format.folded_range) and (bits := (len(values) - 1).bit_length()) <= unsigned_dot_bits(target):
        folded_bits = bits
        excess = -values.start
    group = format.block // format.groups_per_block
    return BlockRecord(block=format.block, group=group, folded_bits=folded_bits, excess=excess, has_sums=format.minimum)


def _sums_of(codes: Vec, size: int) -> Vec:
    """Returns the int32 sums of every `size` neighbouring bytes. The first two rounds stay within their lanes."""
    pairs = bitcast(codes, I16)
    fours = bitcast((pairs << 8 >> 8) + (pairs >> 8), I32)
    sums = (fours << 16 >> 16) + (fours >> 16)
    while sums.lanes * size > codes.lanes:
        sums = take_lanes(sums, 0, sums.lanes // 2, 2) + take_lanes(sums, 1, sums.lanes // 2, 2)
    return sums


@primitive
def _write_record(to: Ptr, codes: Ptr, scale: Ptr, record: BlockRecord) -> None:
    block = load(codes, record.block)
    store(to, block)
    if record.excess:
        store(view(to + record.starts_at, I32), _sums_of(block, record.inputs_per_start) * -record.excess)
    if record.has_sums:
        store(view(to + record.sums_at, F32), cast(_sums_of(block, record.group), F32))
    store(view(to + record.scale_at, F32), load(scale, 1))


@inline
def stage_row(to: Ptr, codes: Ptr, statistics: Ptr, width: int, record: BlockRecord) -> None:
    """Writes the records of a row of `width` codes, which is padded with zeros to whole super-blocks."""
    for block in range((width + record.block - 1) // record.block):
        _write_record(to + block * record.size, codes + block * record.block, statistics + 3 * block, record)
