"""Stages int8 activations for `super_block_tile`, with the terms that every panel of weights would otherwise work out.

A row has one record for each super-block: its codes, then any starts, then any sums, and then its scale. The records of
all rows for one super-block lie together, in the order in which `super_block_tiles` reads them.
"""

import functools
from dataclasses import dataclass

from ....formats import WeightFormat
from ....formats.codec import STEP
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
    sums_in_pairs,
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
    run: int  # if not 0, sub-scales apply as 16-bit sums are widened, after so many steps
    excess: int  # by how much each byte that is multiplied exceeds the weight that it stands for
    has_sums: bool  # float32: each group's sum of codes, which multiplies the weights' minimums

    @property
    def sums_integers(self) -> bool:
        return bool(self.folded_bits or self.run)

    @property
    def inputs_per_start(self) -> int:
        """A start is -excess * the sum of so many codes. Dot products that begin there cancel the excess.

        It is an int32 or, for a run, an int16 for each half of a step.
        """
        return self.block if self.folded_bits else self.run * STEP or self.group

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


def _longest_run(format: WeightFormat, steps: int) -> int:
    """Returns over how many of a group's `steps` the sums of two products of levels fit in 16 bits."""
    largest = max(map(abs, format.table or (format.zero, (1 << format.bits) - 1 - format.zero)))
    return min(steps, 1 << max(7 - (largest - 1).bit_length(), 0))


@functools.cache
def record_for(format: WeightFormat, target: Target) -> BlockRecord:
    """Sub-scales are applied in integers where the target's dot product widens its sums, or takes them folded."""
    form = dot_form(format, target)
    group = format.block // format.groups_per_block
    folded_bits = run = 0
    excess = form.zero + dot_offset(target, form.signed)
    if sums_in_pairs(target):
        run = _longest_run(format, group // STEP)
    elif (values := format.folded_range) and (bits := (len(values) - 1).bit_length()) <= unsigned_dot_bits(target):
        folded_bits = bits
        excess = -values.start
    return BlockRecord(
        block=format.block, group=group, folded_bits=folded_bits, run=run, excess=excess, has_sums=format.minimum
    )


def _starts_of(codes: Vec, record: BlockRecord) -> Vec:
    if not record.run:
        return _sums_of(codes, record.inputs_per_start) * -record.excess
    pairs = bitcast(codes, I16)
    sums = (pairs << 8 >> 8) + (pairs >> 8)
    while sums.lanes * record.run > pairs.lanes:
        steps = bitcast(sums, I32)
        even, odd = (bitcast(take_lanes(steps, first, steps.lanes // 2, 2), I16) for first in (0, 1))
        sums = even + odd
    return bitcast(sums * -record.excess, I32)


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
        store(view(to + record.starts_at, I32), _starts_of(block, record))
    if record.has_sums:
        store(view(to + record.sums_at, F32), cast(_sums_of(block, record.group), F32))
    store(view(to + record.scale_at, F32), load(scale, 1))


@inline
def stage_row(to: Ptr, stride: int, codes: Ptr, statistics: Ptr, width: int, record: BlockRecord) -> None:
    """Writes the records of a row of `width` codes, which is padded with zeros to whole super-blocks."""
    for block in range((width + record.block - 1) // record.block):
        _write_record(to + block * stride, codes + block * record.block, statistics + 3 * block, record)
