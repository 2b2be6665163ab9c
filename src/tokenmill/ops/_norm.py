"""Normalisation."""

from typing import Any

import torch

from ..formats import Group, QuantizedRows
from ._checks import FLOATS, as_matrix, check_apart, check_group, check_rows, number, optional, output, output_matrix
from ._dispatch import allocator, operator

_rms_norm = operator("rms_norm", mutates=["sum_out", "out"])


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    *,
    eps: float = 1e-6,
    residual: torch.Tensor | None = None,
    sum_out: torch.Tensor | None = None,
    quantize: Group | None = None,
    out: torch.Tensor | None = None,
) -> Any:
    """h / sqrt(mean(h^2) + eps) * weight over the last dimension, where h = x + residual, in float32.

    x, residual: floats [..., width]. weight: [width].
    sum_out: receives h. It may be `x` or `residual`, and so may `out`.
    quantize: a group size (16 or a multiple of 32) or "row". The result is then `QuantizedRows`, ready for a `linear`
        whose `weight.group` this is.

    Otherwise returns `out`, or a new tensor in x's dtype.
    """
    check_rows("x", x)
    device, eps = x.device, number("eps", eps, 0)
    weight = optional("weight", weight, FLOATS, x.shape[-1:], device)
    residual = optional("residual", residual, FLOATS, x.shape, device)
    for name, given in (("sum_out", sum_out), ("out", out)):
        if given is not None:
            check_apart(name, output(name, given, x.shape, x.dtype, device), or_same=True, x=x, residual=residual)
            check_apart(name, given, weight=weight, sum_out=sum_out if name == "out" else None)
    result: torch.Tensor | QuantizedRows
    if quantize is None:
        result = output("out", out, x.shape, x.dtype, device)
    elif out is not None:
        raise ValueError("out takes floats, so it cannot be combined with quantize")
    else:
        check_group("quantize", quantize)
        result = QuantizedRows.empty(x.shape, x.dtype, quantize, allocator(device))
    sums = None if sum_out is None else output_matrix("sum_out", sum_out)
    rows = output_matrix("out", result) if isinstance(result, torch.Tensor) else result
    _rms_norm(as_matrix(x), weight, as_matrix(residual), eps, sums, rows)
    return result
