"""Reads tiles of a matrix in any format: floats or codes, in rows or in the panels of `formats.weights`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats import PANEL, Matrix, PackedWeight, QuantizedRows, QuantizedTensor
from ....formats.weights import SUPER_SCALE_LINES
from ..codec import unpack_int4
from ..runtime import View, check_fp8, load, load_raw, view

_PANEL = tl.constexpr(PANEL)
_SUPER_SCALE_LINES = tl.constexpr(SUPER_SCALE_LINES)
_EACH_BYTE = tl.constexpr(0x01010101)


class Scales(NamedTuple):
    """An operand's scales or minimums: [experts, rows, groups] or, if it is packed, [panels, lines, PANEL]."""

    data: View
    super_scales: View | None  # the same memory as float16, if the format has super-blocks


class Operand(NamedTuple):
    """The kernel's view of a weight or of activations. The defaults describe an unpacked matrix of floats."""

    data: View  # [experts, rows, inputs]; if packed [panels, lines, PANEL, inputs], or codes as words of four
    scales: Scales | None = None
    minimums: Scales | None = None
    expert_rows: int = 0  # if packed: how far apart the experts lie
    PACKED: Any = tl.constexpr(False)
    BITS: Any = tl.constexpr(0)  # of a code; 0 for floats
    FLOATING: Any = tl.constexpr(False)  # the codes are FP8
    ZERO: Any = tl.constexpr(0)  # the zero point
    GROUP: Any = tl.constexpr(0)  # inputs that share a scale; 0 for all
    # If packed, the groups in a super-block or the inputs in a line of floats. Otherwise the rows that share a scale.
    BLOCK: Any = tl.constexpr(1)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the tiles that `read_tile` returns."""
        codes = torch.float8_e4m3fn if self.FLOATING.value else torch.int8
        return codes if self.BITS.value else self.data.pointer.dtype


def _packed(x: PackedWeight, experts: int) -> Operand:
    format = x.format
    rows = x.shape[0] // experts
    if not format.bits:
        return Operand(
            data=view(x.data), expert_rows=rows, PACKED=tl.constexpr(True), BLOCK=tl.constexpr(x.data.shape[3])
        )
    if format.floating:  # its codes are viewed as words, so `view` cannot tell
        check_fp8(x.device)
    scales, minimums = (
        None if part is None else Scales(view(part), view(part.view(format.dtype)) if format.block else None)
        for part in (x.scales, x.minimums)
    )
    group = 0 if format.group == "row" else format.group
    return Operand(
        data=view(x.data.view(torch.int32)[..., 0]),
        scales=scales,
        minimums=minimums,
        expert_rows=rows,
        PACKED=tl.constexpr(True),
        BITS=tl.constexpr(format.bits),
        FLOATING=tl.constexpr(format.floating),
        ZERO=tl.constexpr(format.zero),
        GROUP=tl.constexpr(group),
        BLOCK=tl.constexpr(format.groups_per_block),
    )


def operand_of(x: Matrix | QuantizedRows, experts: int = 1) -> Operand:
    if isinstance(x, PackedWeight):
        return _packed(x, experts)
    if isinstance(x, torch.Tensor):
        return Operand(data=view(x, 3))
    if isinstance(x, QuantizedRows):
        x = QuantizedTensor(x.data, x.statistics[..., 0])
    group = x.group_size if x.scales.shape[-1] > 1 else 0
    height = x.block[0] if x.block else 1
    return Operand(
        data=view(x.codes, 3),
        scales=Scales(view(x.scales, 3), None),
        BITS=tl.constexpr(4 if x.nibbles else 8),
        FLOATING=tl.constexpr(x.codes.is_floating_point()),
        GROUP=tl.constexpr(group),
        BLOCK=tl.constexpr(height),
    )


@triton.jit
def _packed_codes(
    x: Operand, rows: tl.tensor, row_mask: tl.tensor, start: tl.tensor, k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Unpacks a tile of codes from panels. Four codes at a time are put together in a word, then taken apart."""
    panel = rows // _PANEL
    lane = rows % _PANEL
    steps = start // 4 + tl.arange(0, BLOCK_K // 4)[None, :]
    if x.BITS == 8:
        words = load_raw(x.data, (panel, steps, lane), row_mask & (4 * steps < k))
    else:
        pairs = start // 8 + tl.arange(0, BLOCK_K // 8)[None, :]
        low = load_raw(x.data, (panel, pairs // 4 * x.BITS + pairs % 4, lane), row_mask & (8 * pairs < k))
        words = tl.interleave(low & 15 * _EACH_BYTE, low >> 4 & 15 * _EACH_BYTE)
        if x.BITS > 4:
            bit = steps % 8 * (x.BITS - 4)
            high = load_raw(x.data, (panel, steps // 8 * x.BITS + 4 + bit // 8, lane), row_mask & (4 * steps < k))
            words |= (high >> bit % 8 & (1 if x.BITS == 5 else 3) * _EACH_BYTE) << 4
    even = tl.interleave(words.to(tl.int8), (words >> 16).to(tl.int8))
    codes = tl.interleave(even, tl.interleave((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))
    return codes.to(tl.float8e4nv, bitcast=True) if x.FLOATING else codes - x.ZERO


@triton.jit
def read_tile(
    x: Operand,
    expert: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads floats or unscaled codes [rows, BLOCK_K] from input `start` on, for `rows` [rows, 1].

    Past `k` they are zero, or in a packed matrix at least finite.
    """
    inputs = start + tl.arange(0, BLOCK_K)[None, :]
    if x.PACKED and x.BITS > 0:
        tile = _packed_codes(x, expert * x.expert_rows + rows, row_mask, start, k, BLOCK_K)
    elif x.PACKED:
        rows += expert * x.expert_rows
        place = rows // _PANEL, inputs // x.BLOCK, rows % _PANEL, inputs % x.BLOCK
        tile = load_raw(x.data, place, row_mask & (inputs < k))
    elif x.BITS == 4:
        pairs = start // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        tile = unpack_int4(load_raw(x.data, (expert, rows, pairs), row_mask & (pairs < k // 2)))
    else:
        tile = load_raw(x.data, (expert, rows, inputs), row_mask & (inputs < k))
    return tile


@triton.jit
def read_scales(
    x: Operand, scales: Scales, expert: tl.tensor, rows: tl.tensor, inputs: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Loads the scales or minimums that apply to these rows and inputs, as float32."""
    group = inputs // x.GROUP if x.GROUP > 0 else 0
    if not x.PACKED:
        values = load(scales.data, (expert, rows // x.BLOCK, group), mask)
    else:
        rows += expert * x.expert_rows
        panel = rows // _PANEL
        lane = rows % _PANEL
        if scales.super_scales is None:
            values = load(scales.data, (panel, group, lane), mask)
        else:
            first = group // x.BLOCK * (_SUPER_SCALE_LINES + x.BLOCK)
            sub_scales = load(scales.data, (panel, first + _SUPER_SCALE_LINES + group % x.BLOCK, lane), mask)
            # As float16, the lanes run on into the next line.
            values = sub_scales * load(scales.super_scales, (panel, first, lane), mask)
    return values
