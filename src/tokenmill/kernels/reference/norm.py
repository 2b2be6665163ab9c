"""Normalisation."""

import torch

from ...formats import QuantizedRows
from .precision import wide
from .quantize import quantize, quantize_rows


def normalize(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    weight: torch.Tensor | None,
    shift: torch.Tensor | None,
    smooth: torch.Tensor | None,
    eps: float,
    centered: bool,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    h = sum((wide(term) for term in (bias, residual) if term is not None), wide(x))
    y = h - h.mean(-1, keepdim=True) if centered else h
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * wide(weight)
    y = y if shift is None else y + wide(shift)
    if sum_out is not None:
        sum_out.copy_(h)
    if isinstance(out, QuantizedRows):
        quantize_rows(y, smooth, out)
    elif out.dtype == torch.int8 and smooth is not None:
        quantize(y, smooth, out)
    else:
        out.copy_(y)
