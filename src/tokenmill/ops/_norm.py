"""RMSNorm and LayerNorm, fused with the residual add before them and the quantisation after them."""

from typing import Any, Literal

import torch

from ..formats import Group, Norm, QuantizedRows
from ._checks import (
    FLOATS,
    as_matrix,
    check_apart,
    check_group,
    check_rows,
    number,
    optional,
    output,
    rows_to_write,
    write_back,
)
from ._dispatch import operator
from ._quantize import quantized_output
from ._shortcut import shortcut

_normalize = operator("normalize", mutates=["sum_out", "out"])


@shortcut
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    *,
    eps: float = 1e-6,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    sum_out: torch.Tensor | None = None,
    quantize: Group | Literal["static"] | None = None,
    smooth: torch.Tensor | None = None,
    mean_square: torch.Tensor | None = None,
    out: torch.Tensor | QuantizedRows | None = None,
) -> Any:
    """h / sqrt(mean(h^2) + eps) * weight + shift over the last dimension, where h = x + bias + residual, in float32.

    x, residual: floats [..., width]. weight, shift, bias, smooth: [width].
    sum_out: receives h. It may be `x` or `residual`, and so may `out`.
    quantize: a group size (16 or a multiple of 32) or "row" gives `QuantizedRows`, ready for a `linear` whose
        `weight.group` this is. "static" gives int8, as the operator `quantize` does with `smooth` for its scale.
    smooth: multiplies the result before it is quantised.
    mean_square: [..., 1]; stands for mean(h^2), where `x` is one rank's part of wider rows.

    Returns `out`, which must be of the result's kind, or a new result. Floats have x's dtype.
    """
    return _norm(False, x, weight, shift, eps, bias, residual, sum_out, quantize, smooth, mean_square, out)


@shortcut
def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    *,
    eps: float = 1e-5,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    sum_out: torch.Tensor | None = None,
    quantize: Group | Literal["static"] | None = None,
    smooth: torch.Tensor | None = None,
    out: torch.Tensor | QuantizedRows | None = None,
) -> Any:
    """As `rms_norm`, but the row's mean is first subtracted from h. `sum_out` receives h from before that."""
    return _norm(True, x, weight, shift, eps, bias, residual, sum_out, quantize, smooth, None, out)


def _norm(
    centered: bool,
    x: Any,
    weight: Any,
    shift: Any,
    eps: Any,
    bias: Any,
    residual: Any,
    sum_out: Any,
    quantize: Any,
    smooth: Any,
    mean_square: Any,
    out: Any,
) -> Any:
    check_rows("x", x)
    device = x.device
    eps = number("eps", eps, 0)
    given = {"bias": bias, "weight": weight, "shift": shift, "smooth": smooth}
    bias, weight, shift, smooth = (optional(name, v, FLOATS, x.shape[-1:], device) for name, v in given.items())
    residual = optional("residual", residual, FLOATS, x.shape, device)
    mean_square = optional("mean_square", mean_square, FLOATS, (*x.shape[:-1], 1), device)
    if quantize is None and smooth is not None:
        raise ValueError("smooth needs quantize")
    result: torch.Tensor | QuantizedRows
    if quantize is None:
        result = output("out", out, x.shape, x.dtype, device)
    elif quantize == "static":
        if smooth is None:
            raise ValueError("quantize='static' needs smooth, which is its scale")
        result = output("out", out, x.shape, torch.int8, device, [torch.int8])
    else:
        check_group("quantize", quantize)
        result = quantized_output(out, tuple(x.shape), x, quantize)
    sums = None if sum_out is None else rows_to_write(output("sum_out", sum_out, x.shape, x.dtype, device))
    for name, written in (("sum_out", sum_out), ("out", out)):
        if isinstance(written, torch.Tensor):
            check_apart(name, written, or_same=True, x=x, residual=residual)
            check_apart(name, written, **given, mean_square=mean_square, sum_out=sum_out if name == "out" else None)
    rows = rows_to_write(result) if isinstance(result, torch.Tensor) else result
    norm = Norm(weight=weight, shift=shift, eps=eps, centered=centered)
    _normalize(as_matrix(x), bias, as_matrix(residual), norm, as_matrix(mean_square), smooth, sums, rows)
    for written, matrix in ((sum_out, sums), (out, rows)):
        if isinstance(written, torch.Tensor) and isinstance(matrix, torch.Tensor):
            write_back(written, matrix)
    return result
