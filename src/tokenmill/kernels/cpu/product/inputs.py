"""Bringing a product's input into the form that its tile reads: floats, or int8 codes with their statistics."""

from typing import Any, NamedTuple

import torch

from ....formats import SPAN, QuantizedRows, QuantizedTensor, Routing, WeightFormat
from ..codec import decode
from ..paging import Pages, pages_of, row_in, scales_in
from ..quantize import Quantized, quantize_rows, store_statistics
from ..rows import WIDTH, Rows, Share, row_at, rows_for, rows_of
from ..runtime import Kernel, empty
from ..simd import I32, Ptr, Target, cast, dot_offset, dots_any_byte, full, load, load_part, store
from .tiles import Inputs
from .weights import Weight


class _Copy(NamedTuple):
    share: Share
    x: Pages  # one page of one head
    width: int  # with the padding
    out: Any


@Kernel
def widen(a: _Copy, task: int, scratch: Ptr) -> None:
    for row in rows_for(a.share, task):
        decode(row_at(a.out, row), WIDTH, a.x, 0, 0, row, a.width)


@Kernel
def regroup(a: _Copy, task: int, scratch: Ptr) -> None:
    """Pads codes that have a scale for each row, and sums them over the weight's groups."""
    for row in rows_for(a.share, task):
        codes, scale = row_in(a.x, 0, 0, row), load(scales_in(a.x.scales, 0, 0, row), 1)  # type: ignore[arg-type]
        for group in range(a.out.groups):
            total = full(0, I32, a.out.lanes)
            for i in range(group * a.out.size, (group + 1) * a.out.size, a.out.lanes):
                part = load_part(codes + i, a.out.lanes, a.x.size - i)
                store(row_at(a.out.codes, row) + i, part)
                total += cast(part, I32)
            store_statistics(row_at(a.out.statistics, row) + 3 * group, scale, total)


def _copied(kernel: Kernel[_Copy], x: torch.Tensor | QuantizedTensor, width: int, out: Rows | Quantized) -> None:
    share = Share.of(x.shape[0], width)
    kernel.launch(share.tasks, _Copy(share, pages_of(x), width, out))


def _takes_codes(x: QuantizedTensor, format: WeightFormat, target: Target) -> bool:
    by_row = x.codes.dtype == torch.int8 and not x.nibbles and x.scales.shape[1] == 1
    return by_row and format.bits > 0 and not format.floating and dots_any_byte(target, format.bits)


def prepare(
    x: torch.Tensor | QuantizedRows | QuantizedTensor, w: Weight, weight_only: bool, routing: Routing, target: Target
) -> Inputs:
    format = w.format
    if isinstance(x, torch.Tensor) and format.group and not (weight_only or format.floating):
        values, x = x, QuantizedRows.empty(x.shape, x.dtype, format.group, empty)
        quantize_rows(values, None, routing, x)
    elif isinstance(x, QuantizedTensor) and _takes_codes(x, format, target):
        codes, x = x, QuantizedRows.empty(x.shape, torch.float32, format.group or SPAN, empty)
        _copied(regroup, codes, w.depth, Quantized.of(x))
    if isinstance(x, QuantizedRows):
        return Inputs(rows_of(x.data), rows_of(x.statistics), dot_offset(target, format.bits))
    given = x.dtype if isinstance(x, torch.Tensor) else None
    paired = target.pair_dot and not format.bits and given == format.dtype == torch.bfloat16
    dtype = torch.bfloat16 if paired else torch.float32
    if isinstance(x, torch.Tensor) and given == dtype and x.shape[1] == w.depth:
        return Inputs(rows_of(x), None, 0)
    floats = rows_of(empty((x.shape[0], w.depth), dtype))
    _copied(widen, x, w.depth, floats)
    return Inputs(floats, None, 0)
