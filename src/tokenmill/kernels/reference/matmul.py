"""Matmul with its epilogue, dense or as a grouped GEMM over experts."""

import itertools

import torch

from ...formats import Epilogue, Matrix, QuantizedRows, QuantizedTensor, Routing
from ...formats.weights import format_of
from .activation import activated, gated_factor
from .precision import upcast
from .quantize import quantize_rows


def linear(
    x: torch.Tensor | QuantizedRows | QuantizedTensor,
    weight: Matrix,
    gate: Matrix | None,
    weight_only: bool,
    epilogue: Epilogue,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Multiplies the dequantised operands, and applies the epilogue.

    With `offsets`, the weights hold a matrix for each expert. Packed ones are padded to the same number of rows.
    """
    group = format_of(weight).input_group
    if isinstance(x, torch.Tensor) and group and not weight_only:
        codes = QuantizedRows.empty(x.shape, x.dtype, group, lambda shape, kind: out.new_zeros(shape, dtype=kind))
        quantize_rows(x, None, Routing(offsets), codes)
        x = codes
    inputs = upcast(x).reshape(-1, x.shape[-1])
    bounds = [0, len(out)] if offsets is None else offsets.tolist()
    experts = len(bounds) - 1
    columns = out.shape[1]
    matrices = upcast(weight).reshape(experts, -1, x.shape[-1])
    gates = None if gate is None else upcast(gate).reshape(matrices.shape)

    def project(rows: torch.Tensor, stack: torch.Tensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        shift = None if bias is None else upcast(bias).view(experts, columns)[expert]
        return torch.nn.functional.linear(rows, stack[expert, :columns], shift)

    for expert, (start, stop) in enumerate(itertools.pairwise(bounds)):
        scale, residual_scale = (
            factor[expert] if isinstance(factor, torch.Tensor) else factor
            for factor in (epilogue.scale, epilogue.residual_scale)
        )
        y = project(inputs[start:stop], matrices, epilogue.bias, expert)
        if gates is not None:
            gate_sums = project(inputs[start:stop], gates, epilogue.gate_bias, expert)
            y = gated_factor(y, epilogue.activation) * activated(gate_sums, epilogue.activation)
        elif not epilogue.last:
            y = activated(y, epilogue.activation)
        y = scale * y
        if epilogue.residual is not None:
            y = y + residual_scale * upcast(epilogue.residual[start:stop])
        out[start:stop] = activated(y, epilogue.activation) if epilogue.last else y
