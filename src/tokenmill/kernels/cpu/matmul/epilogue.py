"""The matmul's fused epilogue: bias, activation, gate, scale and residual, applied to a panel's sums."""

from typing import Any, NamedTuple

import torch

from ....formats import PANEL, Epilogue
from ..activation import activated, gated_factor
from ..rows import Rows, prefetch_rows, row_at, row_if_any, rows_of
from ..simd import Buffer, Ptr, Vec, inline, load, load_part, primitive, routine, store_part


class Output(NamedTuple):
    """The kernel's view of an `Epilogue`. A scale is None, a number, or a pointer to one for each expert."""

    columns: int
    bias: Buffer | None
    gate_bias: Buffer | None
    activation: str | None
    last: bool
    residual: Rows | None
    scale: Any
    residual_scale: Any
    out: Rows

    @classmethod
    def of(cls, epilogue: Epilogue, out: torch.Tensor) -> "Output":
        return cls(
            columns=out.shape[1],
            bias=epilogue.bias,
            gate_bias=epilogue.gate_bias,
            activation=epilogue.activation,
            last=epilogue.last,
            residual=rows_of(epilogue.residual),
            scale=_unless_one(epilogue.scale),
            residual_scale=_unless_one(epilogue.residual_scale),
            out=rows_of(out),
        )


def _unless_one(scale: torch.Tensor | float) -> torch.Tensor | float | None:
    return None if type(scale) is float and scale == 1 else scale


@inline
def _biased(sums: Ptr, bias: Buffer, column: int, count: int) -> Vec:
    y = load(sums, PANEL)
    return y if bias is None else y + load_part(bias + column, PANEL, count)


@primitive
def _scaled(y: Vec, scale: Any, expert: int) -> Vec:
    return y if scale is None else y * (load(scale + expert, 1) if isinstance(scale, Ptr) else scale)


@routine
def apply_epilogue(
    a: Output, expert: int, panel: int, first: int, count: int, sums: Ptr, gate_sums: Ptr | None
) -> None:
    """Applies the epilogue to a panel's sums [count, PANEL], and writes them to the output from row `first` on."""
    column = panel * PANEL
    left = a.columns - column
    bias_at = expert * a.columns + column
    for row in range(count):
        prefetch_rows((row_at(a.out, first + row), row_if_any(a.residual, first + row)), column + PANEL, PANEL)
        y = _biased(sums + row * PANEL, a.bias, bias_at, left)
        if gate_sums is not None:
            gate = _biased(gate_sums + row * PANEL, a.gate_bias, bias_at, left)
            y = gated_factor(y, a.activation) * activated(gate, a.activation)
        elif not a.last:
            y = activated(y, a.activation)
        y = _scaled(y, a.scale, expert)
        if a.residual is not None:
            y += _scaled(load_part(row_at(a.residual, first + row) + column, PANEL, left), a.residual_scale, expert)
        store_part(row_at(a.out, first + row) + column, activated(y, a.activation) if a.last else y, left)
