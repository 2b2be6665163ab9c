"""The microkernel for many rows against signed bytes of weights, with AVX2.

`vpmaddubsw` adds two products of an unsigned and a signed byte, and saturates at 16 bits. It cannot if the signed bytes
have opposite signs. So where two neighbouring activations have the same sign, the second is negated, and its weight is
complemented: (w + 128) * x becomes (127 - w) * -x. Either is w * x plus a term of the row's, which the sum starts from.

A step has two such pairs, so its weights are staged in four *forms*, and each row picks one by its address. That saves
the one instruction in four with which `dot_bytes` moves signs. The integer sums are the same, and so are the results.
"""

from typing import Any

from ....formats import PANEL, SPAN, WeightFormat
from ....formats.codec import STEP
from ..rows import row_at
from ..simd import (
    F32,
    I8,
    I16,
    I32,
    U8,
    U32,
    Ptr,
    Target,
    Vec,
    bitcast,
    cast,
    dot_bytes,
    full,
    inline,
    join_lanes,
    join_rows,
    load,
    local,
    primitive,
    routine,
    split_rows,
    store,
    sum_lanes,
    view,
)
from .decoding import LINE, dot_form, load_dot_bytes, span_at
from .panels import Inputs, Panels, filled, offset_sums, prefetch_panels, store_sums
from .tiles import add_group, group_factors
from .weights import Weight, group_size

_ROWS = 2  # of a tile, which has two panels
_STEPS = SPAN // STEP
MIN_ROWS = _STEPS * _ROWS  # each tile stages a step of the next span, so that the stores overlap with products
_FORMS = (0x80808080, 0x80807F80, 0x7F808080, 0x7F807F80)  # XORed with a step's weights
_SPAN_BYTES = 2 * _STEPS * len(_FORMS) * LINE  # of the forms of two panels
_PREFETCH_BYTES = 2048
# A row has a record for each span: its codes, a byte for each step with the address of its form, an int32 start, and
# the first two statistics of its group. The records of all rows for one span lie together.
_FORMS_AT = SPAN
_START_AT = _FORMS_AT + _STEPS
_STATISTICS_AT = _START_AT + 4
_RECORD = _STATISTICS_AT + 8
_PARTIAL = 2 * PANEL  # int32 for each row, before the records: the sums of a group that goes on in the next span


def opposes(format: WeightFormat, target: Target) -> bool:
    """Whether this microkernel serves codes of activations that meet such weights."""
    is_avx2 = target.byte_dot == "maddubs" and target.lanes < PANEL
    return is_avx2 and dot_form(format, target).signed and not format.sums_blocks and format.group != 16


def opposed_row_bytes(w: Weight) -> int:
    return 4 * _PARTIAL + w.padded_k // SPAN * _RECORD


@primitive
def _write_record(to: Ptr, codes: Ptr, statistics: Ptr) -> None:
    pairs = load(view(codes, I16), SPAN // 2)
    first = pairs << 8 >> 8
    second = pairs >> 8
    negated = (first ^ second) >> 15 ^ -1  # all ones where the signs are the same
    second = (second ^ negated) - negated
    store(view(to, I16), pairs & 0xFF | second << 8)
    both = bitcast(negated, I32)
    store(view(to + _FORMS_AT, U8), cast(both & LINE | both >> 16 & 2 * LINE, U8))
    terms = bitcast((second & negated) - (first + second << 7), I32)
    store(view(to + _START_AT, I32), sum_lanes((terms << 16 >> 16) + (terms >> 16)))
    store(view(to + _STATISTICS_AT, F32), load(statistics, 2))


@inline
def _padded(count: int) -> int:
    return (count + _ROWS - 1) // _ROWS * _ROWS


@inline
def _records(stage: Ptr, rows: int) -> Ptr:
    return view(stage + rows * _PARTIAL, I8)


@routine
def oppose_rows(x: Inputs, w: Weight, first: int, count: int, stage: Ptr) -> None:
    """Stages `count` rows from `first` on. The last one is repeated to fill a tile."""
    rows = _padded(count)
    for row in range(rows):
        source = first + min(row, count - 1)
        to = _records(stage, rows) + row * _RECORD
        for group in range(w.groups):
            statistics = row_at(x.statistics, source) + 3 * group
            for k in range(group * group_size(w), (group + 1) * group_size(w), SPAN):
                _write_record(to, x.data + source * x.stride + k, statistics)  # type: ignore[operator, arg-type]
                to += rows * _RECORD


def _forms_at(forms: Ptr, step: Any, side: int) -> Ptr:
    return forms + (2 * step + side) * (len(_FORMS) * LINE)  # type: ignore[no-any-return]


@primitive
def _stage_step(forms: Ptr, panels: Panels, k: Any, step: Any, format: WeightFormat) -> None:
    for side, (lines, *_) in enumerate(panels):
        words = bitcast(load_dot_bytes(span_at(lines, k, format), step, format), U32)
        for index, mask in enumerate(_FORMS):
            store(view(_forms_at(forms, step, side) + index * LINE, U32), words ^ mask)


@primitive
def _multiply_span(before: Vec, forms: Ptr, records: Ptr) -> Vec:
    rows = []
    for row, total in enumerate(split_rows(before)):
        record = records + row * _RECORD

        def weights(step: int, record: Ptr = record) -> Vec:
            chosen = forms + load(view(record + _FORMS_AT + step, U8), 1)
            return join_lanes([load(_forms_at(chosen, step, side), LINE) for side in range(2)])

        start = full(load(view(record + _START_AT, I32), 1), I32, total.lanes)
        rows.append(dot_bytes(total + start, weights, [record], _STEPS, 8))
    return join_rows(rows)


@routine
def opposed_tiles(w: Weight, panels: Panels, count: int, stage: Ptr) -> None:
    """Multiplies the rows that `oppose_rows` has staged by two panels, into their sums."""
    rows = _padded(count)
    forms = local(U8, _SPAN_BYTES)
    upcoming = local(U8, _SPAN_BYTES)
    for step in range(_STEPS):
        _stage_step(upcoming, panels, 0, step, w.format)
    partial = view(stage, I32)
    records = _records(stage, rows)
    for row in range(0, rows, _ROWS):
        store_sums(offset_sums(panels, row), filled(0, F32, panels, _ROWS))
    spans = group_size(w) // SPAN
    for group in range(w.groups):
        factors = group_factors(panels, group, w.format)
        for span in range(spans):
            k = (group * spans + span) * SPAN
            prefetch_panels(panels, k // SPAN * w.step_bytes + _PREFETCH_BYTES, w.step_bytes)
            forms, upcoming = upcoming, forms
            for row in range(0, rows, _ROWS):
                if row < MIN_ROWS and k + SPAN < w.padded_k:
                    _stage_step(upcoming, panels, k + SPAN, row // _ROWS, w.format)
                dots = filled(0, I32, panels, _ROWS)
                if span > 0:
                    dots = load(partial + row * _PARTIAL, _PARTIAL, _ROWS, _PARTIAL)
                dots = _multiply_span(dots, forms, records)
                if span < spans - 1:
                    store(partial + row * _PARTIAL, dots, _PARTIAL)
                else:
                    statistics = view(records + _STATISTICS_AT, F32)
                    add_group(offset_sums(panels, row), dots, statistics, _RECORD // 4, factors, w.format)
                records += _ROWS * _RECORD
