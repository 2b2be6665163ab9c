"""The kernels' view of a packed weight."""

import functools
from typing import Any, NamedTuple

from ....formats import PANEL, SPAN, PackedWeight, WeightFormat
from ..rows import rows_of
from ..simd import Buffer, Const, inline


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
