"""Matrix products."""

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
    out: torch.Tensor,
) -> None:
    if isinstance(weight, PackedWeight) and weight.group and isinstance(x, torch.Tensor):
        values, x = (
            x,
            QuantizedRows.empty(x.shape, x.dtype, weight.group, lambda shape, dtype: out.new_empty(shape, dtype=dtype)),
        )
        quantize_rows(values, None, x)
    inputs = wide(x).reshape(-1, x.shape[-1])

    def project(matrix: torch.Tensor | PackedWeight, shift: torch.Tensor | None) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, wide(matrix), None if shift is None else wide(shift))

    activate = ACTIVATIONS[activation] if activation else lambda y: y
    y = project(weight, bias)
    y = activate(y) if gate is None else activate(project(gate, gate_bias)) * y
    out.copy_(y if residual is None else y + wide(residual))
