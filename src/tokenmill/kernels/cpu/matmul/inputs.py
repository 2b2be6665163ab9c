"""Brings a matmul's activations into the form that its microkernel reads: floats, or int8 codes with statistics."""

from typing import NamedTuple

import torch

from ....formats import SPAN, QuantizedRows, QuantizedTensor, Routing, WeightFormat
from ....runtime import empty
from ....runtime.memory import round_up
from ..jit import Kernel
from ..paging import Pages, pages_of, row_in, scales_in
from ..quantize import Quantized, quantize_rows, store_statistics
from ..rows import Grid, row_at, rows_of, task_rows
from ..simd import BF16, F32, I8, I32, Ptr, Target, cast, dot_offset, dots_any_byte, full, load, load_part, store
from .block_inputs import record_for
from .decoding import dot_form
from .panels import Inputs
from .weights import Weight

_CACHE_WAY = 4096  # bytes. Rows that lie a multiple of this apart compete for one set of the first-level cache


class _Regroup(NamedTuple):
    grid: Grid
    x: Pages  # one page of one head
    out: Quantized


@Kernel
def regroup(a: _Regroup, task: int, scratch: Ptr) -> None:
    """Pads codes that have a scale for each row, and sums them over the weight's groups."""
    for row in task_rows(a.grid, task):
        codes = row_in(a.x, 0, 0, row)
        scale = load(scales_in(a.x.scales, 0, 0, row), 1)  # type: ignore[arg-type]
        for group in range(a.out.groups):
            total = full(0, I32, a.out.lanes)
            for i in range(group * a.out.group_size, (group + 1) * a.out.group_size, a.out.lanes):
                part = load_part(codes + i, a.out.lanes, a.x.head_dim - i)
                store(row_at(a.out.codes, row) + i, part)
                total += cast(part, I32)
            store_statistics(row_at(a.out.statistics, row) + 3 * group, scale, total)


def _integer_inputs(x: QuantizedRows, format: WeightFormat, target: Target) -> Inputs:
    statistics = rows_of(x.statistics)
    if not format.sums_blocks:
        offset = dot_offset(target, dot_form(format, target).signed)
        return Inputs(data=x.data, stride=x.data.stride(0), statistics=statistics, offset=offset)
    record = record_for(format, target)
    return Inputs(
        data=None,
        stride=record.size,
        statistics=statistics,
        offset=0,
        codes=rows_of(x.data),
        record=record,
        staged_type=I8,
    )


def _takes_codes(x: QuantizedTensor, format: WeightFormat, target: Target) -> bool:
    """Whether the integer microkernel can multiply these codes as they are, without dequantising them."""
    by_row = x.codes.dtype == torch.int8 and not x.nibbles and x.scales.shape[1] == 1
    if not by_row or not format.bits or format.floating:
        return False
    # They may hold -128, and a run that starts from the weights' excess has no room for that.
    fills_16_bits = format.sums_blocks and (record := record_for(format, target)).run and record.excess
    return dots_any_byte(target, dot_form(format, target).signed) and not fills_16_bits


def prepare_inputs(
    x: torch.Tensor | QuantizedRows | QuantizedTensor, w: Weight, weight_only: bool, routing: Routing, target: Target
) -> Inputs:
    """Quantises `x` if the weight's format calls for it, and says whether tasks read it in place or stage it."""
    format = w.format
    if isinstance(x, torch.Tensor) and format.input_group and not weight_only:
        values = x
        x = QuantizedRows.empty(x.shape, x.dtype, format.input_group, empty)
        quantize_rows(values, None, routing, x)
    elif isinstance(x, QuantizedTensor) and _takes_codes(x, format, target):
        codes = x
        x = QuantizedRows.empty(x.shape, torch.float32, format.input_group or SPAN, empty)
        grid = Grid.of(*codes.shape)
        regroup.launch(grid.tasks, _Regroup(grid=grid, x=pages_of(codes), out=Quantized.of(x)))
    if isinstance(x, QuantizedRows):
        return _integer_inputs(x, format, target)
    in_bfloat16 = format.dtype == torch.bfloat16 if not format.bits else not format.minimum
    paired = target.pair_dot and in_bfloat16 and isinstance(x, torch.Tensor) and x.dtype == torch.bfloat16
    if isinstance(x, torch.Tensor) and (paired or x.dtype == torch.float32) and x.shape[1] == w.padded_k:
        crowded = x.shape[0] > 4 and x.stride(0) * x.element_size() % _CACHE_WAY == 0
        if not crowded:
            return Inputs(data=x, stride=x.stride(0), statistics=None, offset=0)
    return Inputs(
        data=None,
        stride=round_up(w.padded_k, 4 * SPAN) + SPAN,
        statistics=None,
        offset=0,
        source=pages_of(x),
        staged_type=BF16 if paired else F32,
    )
