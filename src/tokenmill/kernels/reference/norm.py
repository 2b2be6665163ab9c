"""Normalisation."""

import torch

from ...formats import QuantizedRows
from .precision import wide
from .quantize import quantize_rows


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    residual: torch.Tensor | None,
    eps: float,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    h = wide(x) if residual is None else wide(x) + wide(residual)
    y = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * wide(weight)
    if sum_out is not None:
        sum_out.copy_(h)
    if isinstance(out, QuantizedRows):
        quantize_rows(y, None, out)
    else:
        out.copy_(y)
