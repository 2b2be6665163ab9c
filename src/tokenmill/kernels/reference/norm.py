"""RMSNorm and LayerNorm, with a residual add before and quantisation after."""

import torch

from ...formats import Norm, QuantizedRows, Routing
from .precision import upcast
from .quantize import quantize, quantize_rows


def normalized(h: torch.Tensor, norm: Norm, mean_square: torch.Tensor | None = None) -> torch.Tensor:
    y = h - h.mean(-1, keepdim=True) if norm.centered else h
    mean_square = y.square().mean(-1, keepdim=True) if mean_square is None else upcast(mean_square)
    y = y * torch.rsqrt(mean_square + norm.eps)
    y = y if norm.weight is None else y * upcast(norm.weight)
    return y if norm.shift is None else y + upcast(norm.shift)


def normalize(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm: Norm,
    mean_square: torch.Tensor | None,
    smooth: torch.Tensor | None,
    sum_out: torch.Tensor | None,
    out: torch.Tensor | QuantizedRows,
) -> None:
    h = sum((upcast(term) for term in (bias, residual) if term is not None), upcast(x))
    y = normalized(h, norm, mean_square)
    if sum_out is not None:
        sum_out.copy_(h)
    if isinstance(out, QuantizedRows):
        quantize_rows(y, smooth, Routing(), out)
    elif out.dtype == torch.int8 and smooth is not None:
        quantize(y, smooth, Routing(), out)
    else:
        out.copy_(y)
