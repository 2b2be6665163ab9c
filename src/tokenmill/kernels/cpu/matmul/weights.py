"""The kernels' view of a packed weight, and the kernel that quantises floats into one."""

import functools
from typing import Any, NamedTuple

import torch

from ....formats import PANEL, SPAN, PackedWeight, WeightFormat
from ....formats.codec import STEP
from ..jit import Kernel
from ..quantize import TINY, magnitude_bits
from ..rows import Grid, Rows, row_at, rows_of, task_rows
from ..simd import (
    F32,
    I32,
    U8,
    U32,
    Buffer,
    Const,
    Ptr,
    Vec,
    absolute,
    bitcast,
    cast,
    copysign,
    full,
    inline,
    iota,
    item,
    load,
    load_part,
    max_lanes,
    maximum,
    min_lanes,
    minimum,
    primitive,
    round_to_int,
    split_lanes,
    store,
    view,
    where,
)
from .decoding import LINE


class Weight(NamedTuple):
    """The kernel's view of a `PackedWeight`. A row of `panels` is a panel."""

    panels: Any  # `Rows`; None if the panels are staged from an unpacked weight
    scales: Buffer  # None for floats
    minimums: Buffer  # None if the format has none
    padded_k: int  # in_features, padded
    groups: int
    scales_stride: int  # from one panel's scales, or minimums, to the next one's
    format: WeightFormat
    step: Const  # inputs that the microkernel takes at a time
    step_bytes: Const  # of a panel

    @classmethod
    def of(cls, weight: PackedWeight) -> "Weight":
        step, step_bytes = steps_of(weight.format)
        return cls(
            panels=rows_of(weight.data),
            scales=weight.scales,
            minimums=weight.minimums,
            padded_k=weight.padded_width,
            groups=weight.groups,
            scales_stride=0 if weight.scales is None else weight.scales.stride(0),
            format=weight.format,
            step=step,
            step_bytes=step_bytes,
        )


@functools.cache
def steps_of(format: WeightFormat) -> tuple[int, int]:
    """Returns how many inputs the microkernel takes at a time, and how many bytes of a panel those fill."""
    step = format.inputs_per_line if not format.bits else 16 if format.group == 16 else SPAN
    return step, step * PANEL * (format.bits or 8 * format.dtype.itemsize) // 8


@inline
def group_size(w: Weight) -> int:
    return w.padded_k if w.format.group == "row" else w.format.group  # type: ignore[return-value]


class _Quantize(NamedTuple):
    grid: Grid  # of panels
    rows: int
    width: int
    values: Rows
    w: Weight


@primitive
def _store_codes(span: Ptr, codes: Vec, bits: int) -> None:
    """Writes one row's int32 codes [SPAN], of 4 or 8 bits."""
    words = split_lanes(bitcast(cast(codes, U8), U32), 1)
    if bits == 4:
        words = [low | (high << 4) for low, high in zip(words[::2], words[1::2], strict=True)]
    for line, word in enumerate(words):
        store(view(span + line * LINE, U32), word)


@inline
def _scale_of(values: Ptr, size: int, count: int, format: WeightFormat) -> Vec:
    """Returns the round-to-nearest scale of one group, as ggml's Q8_0 and Q4_0 define it."""
    maxima = full(0, I32, SPAN)
    for i in range(0, size, SPAN):
        maxima = maximum(maxima, magnitude_bits(load_part(values + i, SPAN, count - i)))
    amax = max_lanes(maxima)
    if format.bits == 8:
        return bitcast(amax, F32) / 127.0
    # Q4_0 gives the code -8 to the first value of largest magnitude, whatever its sign.
    return load(values + item(min_lanes(where(maxima == amax, iota(SPAN), SPAN))), 1) / -8.0


@primitive
def _codes_of(x: Vec, format: WeightFormat) -> Vec:
    if format.bits == 4:
        return cast(minimum(x + 8.5, 15.0), I32)
    if format.group == "row":
        return round_to_int(x)
    return cast(maximum(x + copysign(0.49999997, x), -127.0), I32)  # Q8_0 rounds halves away from zero


@Kernel
def quantize_panels(a: _Quantize, task: int, scratch: Ptr) -> None:
    w = a.w
    size = group_size(a.w)
    for panel in task_rows(a.grid, task):
        for lane in range(min(PANEL, a.rows - panel * PANEL)):
            values = row_at(a.values, panel * PANEL + lane)
            codes = row_at(w.panels, panel) + STEP * lane
            for group in range(w.groups):
                start = group * size
                scale = _scale_of(values + start, size, a.width - start, w.format)
                store(w.scales + (panel * w.groups + group) * PANEL + lane, scale)
                inverse = where(absolute(scale) > TINY, 1.0 / scale, 0.0)
                for i in range(start, start + size, SPAN):
                    rounded = _codes_of(load_part(values + i, SPAN, a.width - i) * inverse, w.format)
                    _store_codes(codes + i // SPAN * w.format.bits * LINE, rounded, w.format.bits)


def quantize_weight(values: torch.Tensor, out: PackedWeight) -> None:
    grid = Grid.of(len(out.data), PANEL * out.shape[1])
    rows, width = out.shape
    arguments = _Quantize(grid=grid, rows=rows, width=width, values=rows_of(values), w=Weight.of(out))
    quantize_panels.launch(grid.tasks, arguments)
