"""Reads tiles of a matrix in any format: floats or codes, in rows or in the panels of `formats.weights`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ....formats import PANEL, Matrix, PackedWeight, QuantizedRows, QuantizedTensor, WeightFormat
from ....formats.codec import E8M0
from ..codec import unpack_int4
from ..runtime import View, check_fp8, load, load_raw, view

_PANEL = tl.constexpr(PANEL)


class Scales(NamedTuple):
    """An operand's scales or minimums: [experts, rows, groups] or, if it is packed, [panels, lines, PANEL]."""

    data: View
    super_scales: View | None  # the same memory as floats, if the format has super-blocks


class Plane(NamedTuple):
    """The constants of a `formats.codec.Plane`."""

    LOW: Any
    WIDTH: Any
    MASK: Any


class Codec(NamedTuple):
    """The constants of a packed `WeightFormat`. The defaults describe codes that are their own levels."""

    planes: tuple[Plane, ...] = ()
    ZERO: Any = tl.constexpr(0)  # the zero point
    table: tuple[Any, ...] = ()  # the levels as bytes, four to a word
    DIVISOR: Any = tl.constexpr(1)
    SCALE: Any = tl.constexpr("float")  # what a group has: a float, an "e8m0" byte, or a kind of sub-scale
    SUPER_SCALE_LINES: Any = tl.constexpr(0)
    LINES_PER_BLOCK: Any = tl.constexpr(0)

    @classmethod
    def of(cls, format: WeightFormat) -> "Codec":
        levels = bytes(level & 0xFF for level in format.table)
        return cls(
            planes=tuple(Plane(*map(tl.constexpr, (plane.low, plane.width, plane.mask))) for plane in format.planes),
            ZERO=tl.constexpr(format.zero),
            table=tuple(tl.constexpr(int.from_bytes(levels[i : i + 4], "little")) for i in range(0, len(levels), 4)),
            DIVISOR=tl.constexpr(format.divisor),
            SCALE=tl.constexpr(format.sub_scale if format.block else "e8m0" if format.dtype == E8M0 else "float"),
            SUPER_SCALE_LINES=tl.constexpr(format.super_scale_lines),
            LINES_PER_BLOCK=tl.constexpr(format.lines_per_block),
        )


class Operand(NamedTuple):
    """The kernel's view of a weight or of activations. The defaults describe an unpacked matrix of floats."""

    data: View  # [experts, rows, inputs]; if packed [panels, lines, PANEL, inputs], or codes as words of four
    scales: Scales | None = None
    minimums: Scales | None = None
    expert_rows: int = 0  # if packed: how far apart the experts lie
    PACKED: Any = tl.constexpr(False)
    BITS: Any = tl.constexpr(0)  # of a code; 0 for floats
    FLOATING: Any = tl.constexpr(False)  # the codes are FP8
    codec: Codec = Codec()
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
        codec=Codec.of(format),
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
def _plane(
    x: Operand,
    rows: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    k: tl.tensor,
    plane: Plane,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads one bit plane of a tile of codes, as a word [rows, BLOCK_K / 4] for each step."""
    if plane.WIDTH == 4:  # one load serves two steps
        pairs = start // 8 + tl.arange(0, BLOCK_K // 8)[None, :]
        line = pairs // 4 * x.BITS + plane.LOW + pairs % 4
        both = load_raw(x.data, (rows // _PANEL, line, rows % _PANEL), row_mask & (8 * pairs < k))
        words = tl.interleave(both & plane.MASK, both >> 4 & plane.MASK)
    else:
        steps = start // 4 + tl.arange(0, BLOCK_K // 4)[None, :]
        position = steps % 8 * plane.WIDTH
        line = steps // 8 * x.BITS + plane.LOW + position // 8
        words = load_raw(x.data, (rows // _PANEL, line, rows % _PANEL), row_mask & (4 * steps < k))
        words = words >> position % 8 & plane.MASK
    return words << plane.LOW


@triton.jit
def _looked_up(codes: tl.tensor, codec: Codec) -> tl.tensor:
    """Returns each code's byte of the table, by choosing the word that holds it and shifting that."""
    codes = codes.to(tl.uint32)
    words = tl.full(codes.shape, codec.table[0], tl.uint32)
    for word in tl.static_range(1, len(codec.table)):
        words = tl.where(codes >> 2 == word, tl.full(codes.shape, codec.table[word], tl.uint32), words)
    return (words >> (codes & 3) * 8).to(tl.int8)


@triton.jit
def _packed_codes(
    x: Operand, rows: tl.tensor, row_mask: tl.tensor, start: tl.tensor, k: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Unpacks a tile of levels from panels. Four codes at a time are put together in a word, then taken apart."""
    if x.BITS == 8:
        steps = start // 4 + tl.arange(0, BLOCK_K // 4)[None, :]
        words = load_raw(x.data, (rows // _PANEL, steps, rows % _PANEL), row_mask & (4 * steps < k))
    else:
        words = _plane(x, rows, row_mask, start, k, x.codec.planes[0], BLOCK_K)
        for index in tl.static_range(1, len(x.codec.planes)):
            words |= _plane(x, rows, row_mask, start, k, x.codec.planes[index], BLOCK_K)
    even = tl.interleave(words.to(tl.int8), (words >> 16).to(tl.int8))
    codes = tl.interleave(even, tl.interleave((words >> 8).to(tl.int8), (words >> 24).to(tl.int8)))
    if len(x.codec.table) > 0:
        codes = _looked_up(codes, x.codec)
    return codes.to(tl.float8e4nv, bitcast=True) if x.FLOATING else codes - x.codec.ZERO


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
    """Loads floats or unscaled levels [rows, BLOCK_K] from input `start` on, for `rows` [rows, 1].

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
def _scales_in_blocks(
    x: Operand, scales: Scales, panel: tl.tensor, lane: tl.tensor, group: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Loads super-block scale * sub-scale, as float32."""
    first = group // x.BLOCK * x.codec.LINES_PER_BLOCK
    within = group % x.BLOCK
    line = first + x.codec.SUPER_SCALE_LINES + (within // 2 if x.codec.SCALE == "uint4" else within)
    stored = load_raw(scales.data, (panel, line, lane), mask)
    if x.codec.SCALE == "uint4":
        values = (stored >> within % 2 * 4 & 15).to(tl.float32)
    elif x.codec.SCALE == "e4m3":  # by way of float16, so that the GPU need not know FP8
        values = (stored.to(tl.int16) << 7 & -0x4001).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = stored.to(tl.float32)
    return values * load(scales.super_scales, (panel, first, lane), mask)  # as floats, lanes run on into later lines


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
        if x.codec.SCALE == "float":
            values = load(scales.data, (panel, group, lane), mask)
        elif x.codec.SCALE == "e8m0":  # the lowest code is a subnormal number
            exponents = load_raw(scales.data, (panel, group, lane), mask).to(tl.int32)
            values = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
        else:
            values = _scales_in_blocks(x, scales, panel, lane, group, mask)
        if x.codec.DIVISOR != 1:
            values *= 1 / x.codec.DIVISOR
    return values
