"""Matrix products."""

import itertools

import torch

from ...formats import PackedWeight, QuantizedRows
from .activation import ACTIVATIONS
from .precision import wide
from .quantize import quantize_rows


def linear(
    x: torch.Tensor | QuantizedRows,
    weight: torch.Tensor | PackedWeight,
    bias: torch.Tensor | None,
    gate: torch.Tensor | PackedWeight | None,
    gate_bias: torch.Tensor | None,
    activation: str | None,
    residual: torch.Tensor | None,
    offsets: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """With `offsets`, the weights hold one matrix for each expert, each padded to the same number of rows."""
    if isinstance(weight, PackedWeight) and weight.group and isinstance(x, torch.Tensor):
        values, x = (
            x,
            QuantizedRows.empty(x.shape, x.dtype, weight.group, lambda shape, dtype: out.new_empty(shape, dtype=dtype)),
        )
        quantize_rows(values, None, x)
    inputs = wide(x).reshape(-1, x.shape[-1])
    bounds = [0, len(out)] if offsets is None else offsets.tolist()
    experts, columns = len(bounds) - 1, out.shape[1]

    def project(matrix: torch.Tensor | PackedWeight, shift: torch.Tensor | None) -> torch.Tensor:
        matrices = wide(matrix).unflatten(0, (experts, -1))[:, :columns]
        shifts = [None] * experts if shift is None else wide(shift).view(experts, columns)
        parts = zip(itertools.pairwise(bounds), matrices, shifts, strict=True)
        return torch.cat([torch.nn.functional.linear(inputs[start:stop], w, b) for (start, stop), w, b in parts])

    activate = ACTIVATIONS[activation] if activation else lambda y: y
    y, rows = project(weight, bias), slice(bounds[0], bounds[-1])
    y = activate(y) if gate is None else activate(project(gate, gate_bias)) * y
    out[rows] = y if residual is None else y + wide(residual[rows])
