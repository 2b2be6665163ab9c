"""Quantising, and undoing it."""

import torch

from ..formats import Destination, Group, QuantizedRows, QuantizedTensor, Routing
from ..formats.quantized import as_cache
from ._cache import read, store
from ._checks import (
    CODES,
    as_matrix,
    check_apart,
    check_choice,
    check_count,
    check_group,
    check_rows,
    output,
    output_matrix,
    result_dtype,
)
from ._compound import check_quantized, check_routing, flattened, per_expert, routing_of
from ._dispatch import allocator, operator
from ._shortcut import shortcut
from ._skipped_rows import zero_rows_of_no_expert

_quantize = operator("quantize", mutates=["out"], check_values=check_routing)
_quantize_rows = operator("quantize_rows", mutates=["out"], check_values=check_routing)


def _result_shape(x: torch.Tensor, routing: Routing) -> tuple[int, ...]:
    return tuple(x.shape) if routing.sources is None else (routing.sources.shape[0], x.shape[-1])


@shortcut
def quantize(
    x: torch.Tensor,
    scale: torch.Tensor,
    *,
    dtype: torch.dtype = torch.int8,
    offsets: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x * scale, for floats `x` [..., width] and `scale` [width], rounded half to even.

    dtype: int8, which saturates at -128 and 127, or float8_e4m3fn, which saturates at 448.
    offsets, tokens: as in `quantize_rows`. `scale` may then be [experts, width].
    """
    check_rows("x", x)
    routing = routing_of(offsets, tokens, x.device)
    if scale is None:
        raise TypeError("scale must be a tensor, not None")
    factors = per_expert("scale", scale, routing, x.shape[-1], x.device)
    if dtype not in CODES:
        raise TypeError(f"dtype must be int8 or float8_e4m3fn, not {dtype}")
    result = output("out", out, _result_shape(x, routing), dtype, x.device, [dtype])
    if out is None:
        zero_rows_of_no_expert(result, routing.offsets)
    else:
        check_apart("out", out, x=x, scale=scale, offsets=offsets, tokens=tokens)
    _quantize(as_matrix(x), factors, routing, output_matrix("out", result))
    return result


@shortcut
def quantize_rows(
    x: torch.Tensor,
    group: Group = "row",
    *,
    smooth: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    tokens: torch.Tensor | None = None,
    out: QuantizedRows | None = None,
) -> QuantizedRows:
    """Quantises x * smooth, for floats `x` [..., width] and `smooth` [width], to int8 as the input of a product.

    Each `group` of values (16, a multiple of 32, or "row") has the scale max|value| / 127. Codes are rounded half to
    even. A group of zeros has scale 0 and codes 0.

    tokens: [rows], as from `sort_by_expert`. Row i of the result is then made from row `tokens[i]` of x.
    offsets: as in `grouped_linear`, also for rows of no expert. `smooth` may then be [experts, width].
    out: an earlier result of the same shape and group, to be overwritten.
    """
    check_rows("x", x)
    check_group("group", group)
    routing = routing_of(offsets, tokens, x.device)
    smooth = per_expert("smooth", smooth, routing, x.shape[-1], x.device)
    result = quantized_output(out, _result_shape(x, routing), x, group)
    if out is None:
        zero_rows_of_no_expert(result, routing.offsets)
    _quantize_rows(as_matrix(x), smooth, routing, result)
    return result


def quantized_output(out: object, shape: tuple[int, ...], x: torch.Tensor, group: Group) -> QuantizedRows:
    if out is None:
        return QuantizedRows.empty(shape, x.dtype, group, allocator(x.device))
    if not isinstance(out, QuantizedRows) or (out.shape, out.group, out.device) != (shape, group, x.device):
        raise ValueError(
            f"to quantize in groups of {group!r}, out must be such QuantizedRows {list(shape)} on {x.device}"
        )
    return out


@shortcut
def quantize_groups(x: torch.Tensor, group: int | None = None, *, codes: str = "int8") -> QuantizedTensor:
    """Quantises floats [..., rows, width], with a float32 scale for every `group` values or, by default, each row.

    `codes` is "int8", "int4" or "fp8", and a scale is max|value| / 127, 7 or 448. The result serves as a weight.
    """
    check_rows("x", x)
    check_choice("codes", codes, ("int8", "int4", "fp8"))
    *lead, width = x.shape
    if group is not None:
        check_count("group", group, width)
    nibbles = -1 if codes == "int4" else None
    if not lead or width % (group or 1) or (nibbles and width % 2):
        raise ValueError(f"x must have rows, and a width that holds whole groups and bytes, not shape {list(x.shape)}")
    allocate = allocator(x.device)
    dtype = torch.float8_e4m3fn if codes == "fp8" else torch.int8
    data = allocate((*lead, width // 2 if nibbles else width), dtype)
    result = QuantizedTensor(data, allocate((*lead, width // (group or width)), torch.float32), nibbles=nibbles)
    destination = Destination(k_cache=as_cache(flattened(result)), v_cache=None, slots=None)
    store(None, as_matrix(x)[:, None], None, None, destination, None)
    return result


@shortcut
def dequantize(
    x: QuantizedTensor, *, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """code * scale. Returns `out`, or a new tensor in `dtype`, which is float32 by default."""
    if not isinstance(x, QuantizedTensor):
        raise TypeError(f"x must be a QuantizedTensor, not {type(x).__name__}")
    check_quantized("x", x, None, None)
    result = output("out", out, x.shape, result_dtype(dtype, out, torch.float32), x.device)
    if out is not None:
        check_apart("out", out, x=x)
    read(as_cache(flattened(x)), None, output_matrix("out", result)[:, None])
    return result
