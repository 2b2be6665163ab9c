"""Reads tiles of a matrix in any format: floats or codes, in rows or in the panels of `formats.weights`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats import PANEL, Matrix, PackedWeight, QuantizedRows, QuantizedTensor
from ....formats.weights import UNIT_LINES
from ..codec import unpacked
from ..runtime import View, fetch, load, view

_PANEL = tl.constexpr(PANEL)
_UNIT_LINES = tl.constexpr(UNIT_LINES)
_EACH_BYTE = tl.constexpr(0x01010101)


class Factors(NamedTuple):
    """Scales or minimums: [experts, rows, groups] or, if packed, [panels, lines, PANEL]."""

    data: View
    units: View | None  # the same memory as float16, if the format has blocks


class Operand(NamedTuple):
    data: View  # [experts, rows, inputs]; if packed [panels, lines, PANEL, inputs], or codes as words of four
    scales: Factors | None
    minimums: Factors | None
    expert_rows: int  # if packed: how far apart the experts lie
    PACKED: Any
    BITS: Any  # of a code; 0 for floats
    FLOATING: Any  # the codes are FP8
    ZERO: Any
    GROUP: Any  # inputs that share a scale; 0 for all
    BLOCK: Any  # packed: groups that share a unit, or inputs in a line of floats. Otherwise rows that share a scale

    @property
    def dtype(self) -> torch.dtype:
        """Of a tile."""
        codes = torch.float8_e4m3fn if self.FLOATING.value else torch.int8
        return codes if self.BITS.value else self.data.pointer.dtype


def _packed(x: PackedWeight, experts: int) -> Operand:
    format = x.format
    rows = x.shape[0] // experts
    if not format.bits:
        return Operand(view(x.data), None, None, rows, *map(tl.constexpr, (True, 0, False, 0, 0, x.data.shape[3])))
    scales, minimums = (
        None if part is None else Factors(view(part), view(part.view(format.dtype)) if format.block else None)
        for part in (x.scales, x.minimums)
    )
    group = 0 if format.group == "row" else format.group
    constants = True, format.bits, format.floating, format.zero, group, format.groups_per_block
    return Operand(view(x.data.view(torch.int32)[..., 0]), scales, minimums, rows, *map(tl.constexpr, constants))


def operand_of(x: Matrix | QuantizedRows, experts: int = 1) -> Operand:
    if isinstance(x, PackedWeight):
        return _packed(x, experts)
    if isinstance(x, torch.Tensor):
        return Operand(view(x, 3), None, None, 0, *map(tl.constexpr, (False, 0, False, 0, 0, 1)))
    if isinstance(x, QuantizedRows):
        x = QuantizedTensor(x.data, x.statistics[..., 0])
    group = x.group_size if x.scales.shape[-1] > 1 else 0
    height = x.block[0] if x.block else 1
    constants = False, 4 if x.nibbles else 8, x.codes.is_floating_point(), 0, group, height
    return Operand(view(x.codes, 3), Factors(view(x.scales, 3), None), None, 0, *map(tl.constexpr, constants))


@triton.jit
def _packed_codes(
    x: Operand, rows: tl.tensor, held: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Four codes at a time are put together in a word, which is then taken apart."""
    panel = rows // _PANEL
    lane = rows % _PANEL
    steps = start // 4 + tl.arange(0, DEPTH // 4)[None, :]
    if x.BITS == 8:
        words = fetch(x.data, (panel, steps, lane), held & (4 * steps < depth))
    else:
        pairs = start // 8 + tl.arange(0, DEPTH // 8)[None, :]
        low = fetch(x.data, (panel, pairs // 4 * x.BITS + pairs % 4, lane), held & (8 * pairs < depth))
        words = tl.interleave(low & 15 * _EACH_BYTE, low >> 4 & 15 * _EACH_BYTE)
        if x.BITS > 4:
            bit = steps % 8 * (x.BITS - 4)
            high = fetch(x.data, (panel, steps // 8 * x.BITS + 4 + bit // 8, lane), held & (4 * steps < depth))
            words |= (high >> bit % 8 & (1 if x.BITS == 5 else 3) * _EACH_BYTE) << 4
    even = tl.interleave(words.to(tl.int8), (words >> 16).to(tl.int8))
    codes = tl.interleave(even, tl.interleave((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))
    return codes.to(tl.float8e4nv, bitcast=True) if x.FLOATING else codes - x.ZERO


@triton.jit
def read_tile(
    x: Operand,
    expert: tl.tensor,
    rows: tl.tensor,
    held: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Floats or unscaled codes [rows, DEPTH] from input `start` on, for `rows` [rows, 1].

    Past `depth` they are zero, or in a packed matrix at least finite.
    """
    inputs = start + tl.arange(0, DEPTH)[None, :]
    if x.PACKED and x.BITS > 0:
        tile = _packed_codes(x, expert * x.expert_rows + rows, held, start, depth, DEPTH)
    elif x.PACKED:
        rows += expert * x.expert_rows
        place = rows // _PANEL, inputs // x.BLOCK, rows % _PANEL, inputs % x.BLOCK
        tile = fetch(x.data, place, held & (inputs < depth))
    elif x.BITS == 4:
        pairs = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        tile = unpacked(fetch(x.data, (expert, rows, pairs), held & (pairs < depth // 2)))
    else:
        tile = fetch(x.data, (expert, rows, inputs), held & (inputs < depth))
    return tile


@triton.jit
def read_factors(
    x: Operand, factors: Factors, expert: tl.tensor, rows: tl.tensor, inputs: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The scales or minimums that apply to these rows and inputs."""
    group = inputs // x.GROUP if x.GROUP > 0 else 0
    if not x.PACKED:
        values = load(factors.data, (expert, rows // x.BLOCK, group), mask)
    else:
        rows += expert * x.expert_rows
        panel = rows // _PANEL
        lane = rows % _PANEL
        if factors.units is None:
            values = load(factors.data, (panel, group, lane), mask)
        else:
            first = group // x.BLOCK * (_UNIT_LINES + x.BLOCK)
            multiples = load(factors.data, (panel, first + _UNIT_LINES + group % x.BLOCK, lane), mask)
            values = multiples * load(factors.units, (panel, first, lane), mask)  # the lanes run on into the next line
    return values
