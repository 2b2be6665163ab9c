"""Quantising activations."""

import torch

from ..formats import Group, QuantizedRows
from ._checks import FLOATS, as_matrix, check_apart, check_group, check_rows, optional, output, output_matrix, readable
from ._dispatch import allocator, operator

_quantize = operator("quantize", mutates=["out"])
_quantize_rows = operator("quantize_rows", mutates=["out"])


def quantize(
    x: torch.Tensor, scale: torch.Tensor, *, dtype: torch.dtype = torch.int8, out: torch.Tensor | None = None
) -> torch.Tensor:
    """x * scale, for floats `x` [..., width] and `scale` [width], rounded half to even.

    `dtype` is int8, which saturates at -128 and 127, or float8_e4m3fn, which saturates at 448.
    """
    check_rows("x", x)
    scale = readable("scale", scale, FLOATS, x.shape[-1:], x.device)
    if dtype not in (torch.int8, torch.float8_e4m3fn):
        raise TypeError(f"dtype must be int8 or float8_e4m3fn, not {dtype}")
    result = output("out", out, x.shape, dtype, x.device, [dtype])
    if out is not None:
        check_apart("out", out, x=x, scale=scale)
    _quantize(as_matrix(x), scale, output_matrix("out", result))
    return result


def quantize_rows(x: torch.Tensor, group: Group = "row", *, smooth: torch.Tensor | None = None) -> QuantizedRows:
    """Quantises x * smooth, for floats `x` [..., width] and `smooth` [width], to int8.

    Each `group` of values (16, a multiple of 32, or "row") has the scale max|value| / 127. Codes are rounded half to
    even. A group of zeros has scale 0 and codes 0.
    """
    check_rows("x", x)
    check_group("group", group)
    smooth = optional("smooth", smooth, FLOATS, x.shape[-1:], x.device)
    result = QuantizedRows.empty(x.shape, x.dtype, group, allocator(x.device))
    _quantize_rows(as_matrix(x), smooth, result)
    return result
