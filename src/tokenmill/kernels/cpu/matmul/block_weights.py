"""Brings a super-block's weights to `super_block_tile`: from their packed form, or from a stage.

Unpacking costs a tile of rows up to a third of its instructions. So when many tiles pass over a super-block, it is
unpacked once into a *stage* in the first-level cache. The values are the same either way, and so are the results.
"""

from typing import Any

from ....formats import PANEL, SPAN, WeightFormat
from ....formats.codec import STEP
from ..simd import F32, I8, I16, I32, U8, Ptr, Vec, bitcast, cast, current_target, load, local, primitive, store, view
from .block_inputs import BlockRecord
from .decoding import LINE, dot_form, integer_sub_scales, load_codes, load_dot_bytes, span_at
from .panels import Panel, Panels, prefetch_scales

_BOTH_BYTES = 0x0101
_STEPS = SPAN // STEP
# The lines of a span in a stage: its steps, the factors of up to two groups, and those of their minimums.
_FACTORS = _STEPS
_MINIMUM_FACTORS = _FACTORS + 2
_LINES = _MINIMUM_FACTORS + 2


def _in_both_halves(sub_scales: Vec) -> Vec:
    return sub_scales & 0xFFFF | sub_scales << 16


def _folded(codes: Vec, sub_scales: Vec, format: WeightFormat) -> Vec:
    """Returns the bytes level * sub-scale, shifted to start at zero.

    One 16-bit product serves two codes: each result fits its byte, so whatever one carries into the other cancels.
    """
    assert format.folded_range
    factors = bitcast(_in_both_halves(sub_scales), I16)
    shifts = (factors * -format.zero - format.folded_range.start) * _BOTH_BYTES
    return bitcast(bitcast(codes, I16) * factors + shifts, U8)


class PackedSpan:
    """Unpacks one span of a panel's super-block into registers."""

    def __init__(self, panel: Panel, block: Any, span: Any, format: WeightFormat, record: BlockRecord) -> None:
        lines, self._scales, self._minimums, _ = panel
        self._at = span_at(lines, block * format.block + span * SPAN, format)
        self._block = block
        self._first_group = span * (SPAN // record.group)
        self._format = format
        self._record = record

    def _sub_scales(self, scales: Ptr, index: int) -> Vec:
        format = self._format
        group = self._first_group + index
        line = self._block * format.lines_per_block + format.super_scale_lines + (group >> format.groups_per_line - 1)
        if index == 0:
            prefetch_scales(scales + line * PANEL)
        return integer_sub_scales(load(scales + line * PANEL, PANEL), group, format)

    def step(self, step: int) -> Vec:
        """Returns the bytes that a step multiplies."""
        if not self._record.folded_bits:
            return load_dot_bytes(self._at, step, self._format)
        sub_scales = self._sub_scales(self._scales, step * STEP // self._record.group)
        return _folded(load_codes(self._at, step, self._format, PANEL), sub_scales, self._format)

    def factors(self, index: int) -> Vec:
        """Returns the sub-scales of the span's group `index`: as a `Widening` takes them, or else as float32."""
        sub_scales = self._sub_scales(self._scales, index)
        return _in_both_halves(sub_scales) if self._record.run else cast(sub_scales, F32)

    def minimum_factors(self, index: int) -> Vec:
        """Returns the float32 sub-scales of a group's minimums."""
        return cast(self._sub_scales(self._minimums, index), F32)


class StagedSpan:
    """Loads what a `PackedSpan` gave to `stage_span`."""

    def __init__(self, at: Ptr, format: WeightFormat, record: BlockRecord) -> None:
        self._at = at
        self._byte = I8 if dot_form(format, current_target()).signed else U8
        self._factor = I32 if record.run else F32

    def step(self, step: int) -> Vec:
        return load(view(self._at + step * LINE, self._byte), LINE)

    def factors(self, index: int) -> Vec:
        return load(view(self._at + (_FACTORS + index) * LINE, self._factor), PANEL)

    def minimum_factors(self, index: int) -> Vec:
        return load(view(self._at + (_MINIMUM_FACTORS + index) * LINE, F32), PANEL)


def _place(stage: Ptr, panels: Panels, side: int, span: Any) -> Ptr:
    return stage + (span * len(panels) + side) * (_LINES * LINE)  # type: ignore[no-any-return]


def spans_of(
    panels: Panels, stage: Ptr | None, block: Any, span: Any, format: WeightFormat, record: BlockRecord
) -> list[PackedSpan] | list[StagedSpan]:
    """Returns a span of each panel, from the `stage` if there is one."""
    if stage is None:
        return [PackedSpan(panel, block, span, format, record) for panel in panels]
    return [StagedSpan(_place(stage, panels, side, span), format, record) for side in range(len(panels))]


@primitive
def new_stage(panels: Panels, format: WeightFormat) -> Ptr:
    return local(U8, format.block // SPAN * len(panels) * _LINES * LINE)


@primitive
def stage_span(stage: Ptr, panels: Panels, block: Any, span: Any, format: WeightFormat, record: BlockRecord) -> None:
    for side, panel in enumerate(panels):
        packed = PackedSpan(panel, block, span, format, record)
        to = _place(stage, panels, side, span)
        for step in range(_STEPS):
            store(to + step * LINE, bitcast(packed.step(step), U8))
        for index in range(SPAN // record.group):
            if not record.folded_bits:
                store(to + (_FACTORS + index) * LINE, bitcast(packed.factors(index), U8))
            if format.minimum:
                store(to + (_MINIMUM_FACTORS + index) * LINE, bitcast(packed.minimum_factors(index), U8))
