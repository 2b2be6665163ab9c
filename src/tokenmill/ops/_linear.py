"""Operators that read a weight matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..formats import QUANTIZATIONS, PackedWeight, QuantizedRows, WeightFormat
from ..kernels.reference.activation import ACTIVATIONS
from ._checks import (
    FLOATS,
    INDICES,
    as_matrix,
    check,
    check_apart,
    check_choice,
    check_range,
    check_rows,
    on_host,
    optional,
    output,
    output_matrix,
    readable,
    unit_stride,
)
from ._dispatch import operator

Weight = torch.Tensor | PackedWeight


def _check_ids(ids: torch.Tensor, weight: Weight) -> None:
    check_range("ids", ids, 0, weight.shape[0] - 1)


def _check_offsets(offsets: torch.Tensor | None, out: torch.Tensor) -> None:
    if offsets is not None:
        check_range("offsets", offsets, 0, len(out))
        if (np.diff(on_host(offsets)) < 0).any():
            raise ValueError("offsets must not fall")


_quantize_weight = operator("quantize_weight", mutates=["out"])
_embedding = operator("embedding", mutates=["out"], check_values=_check_ids)
_linear = operator("linear", mutates=["out"], check_values=_check_offsets)


def _check_weight(name: str, weight: Weight, device: torch.device | None) -> None:
    if isinstance(weight, PackedWeight):
        check(name, weight.data, (weight.data.dtype,), None, device)
        return
    check(name, weight, FLOATS, (None, None), device)
    if 0 in weight.shape:
        raise ValueError(f"{name} is empty: its shape is {list(weight.shape)}")


def pack_weight(weight: torch.Tensor, quant: str | None = None) -> PackedWeight:
    """Lays out a float matrix [out_features, in_features], of any size, for `linear` and `embedding`.

    `quant` is "q8_0" or "q4_0" (8 or 4 bits, a scale for every 32 inputs), "w8a8" (8 bits, a scale for each row), or
    None to keep the values as they are. The result shares no memory with `weight`.
    """
    check("weight", weight, FLOATS)
    _check_weight("weight", weight, None)
    check_choice("quant", quant, [*QUANTIZATIONS, None])
    format = WeightFormat(weight.dtype) if quant is None else QUANTIZATIONS[quant]
    packed = PackedWeight.zeros(format, (weight.shape[0], weight.shape[1]), weight.device)
    if packed.scales is None:
        packed.set_values(weight.detach())
        return packed
    _quantize_weight(unit_stride(weight), packed)
    if not np.isfinite(on_host(packed.scales)).all():
        raise ValueError(f"weight holds NaN, infinity or values too large for {quant}")
    return packed


def embedding(
    ids: torch.Tensor, weight: Weight, *, dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Rows of `weight` [vocabulary, width], plain or packed, for int32 or int64 `ids` [...]. Returns [..., width].

    The result's dtype is that of `out`, else `dtype`, else the weight's (float32 if it is quantised).
    """
    check("ids", ids, INDICES)
    _check_weight("weight", weight, ids.device)
    if dtype not in (None, *FLOATS):
        raise TypeError(f"dtype must be float32, float16 or bfloat16, not {dtype}")
    if isinstance(weight, PackedWeight):
        natural = torch.float32 if weight.format.bits else weight.format.dtype
    else:
        weight, natural = unit_stride(weight), weight.dtype
    result = output(
        "out", out, (*ids.shape, weight.shape[1]), dtype or natural, ids.device, [dtype] if dtype else FLOATS
    )
    if out is not None:
        check_apart("out", out, ids=ids, weight=weight)
    _embedding(unit_stride(ids.reshape(-1)), weight, output_matrix("out", result))
    return result


def _format_of(weight: Weight) -> object:
    return weight.format if isinstance(weight, PackedWeight) else f"a plain {weight.dtype} tensor"


def linear(
    x: torch.Tensor | QuantizedRows,
    weight: Weight,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Weight | None = None,
    gate_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """activation(x @ weight.T + bias) + residual or, with a gate,
    activation(x @ gate.T + gate_bias) * (x @ weight.T + bias) + residual.

    x: floats [..., in_features]. A quantised weight has x quantised to int8 in groups of `weight.group`; x may also
        arrive that way, from `rms_norm` or `quantize_rows`.
    weight, gate: [out_features, in_features], in one format. Use `pack_weight`: a plain tensor is packed again at
        every call.
    bias, gate_bias: [out_features].
    activation: "relu", "silu", "gelu", "gelu_tanh", "quick_gelu" or None.
    residual, out: [..., out_features]; they may be the same tensor.

    Sums are float32. Returns `out`, or a new tensor in x's dtype.
    """
    _check_weight("weight", weight, None)
    return multiply(x, weight, weight.shape[:1], bias, activation, gate, gate_bias, residual, None, out)


def multiply(
    x: Any,
    weight: Weight,
    outputs: Sequence[int],
    bias: Any,
    activation: Any,
    gate: Any,
    gate_bias: Any,
    residual: Any,
    offsets: Any,
    out: Any,
) -> torch.Tensor:
    """Checks and launches any product. `outputs` is [out_features] or, with offsets, [experts, out_features]."""
    if not isinstance(x, QuantizedRows):
        check_rows("x", x)
    device = x.device
    _check_weight("weight", weight, device)
    columns, depth = outputs[-1], weight.shape[1]
    if x.shape[-1] != depth:
        raise ValueError(f"x has {x.shape[-1]} features, but weight takes {depth}")
    if isinstance(x, QuantizedRows) and x.group != (wanted := getattr(weight, "group", None)):
        raise ValueError(
            f"x is quantised with group {x.group!r}, but weight takes {f'group {wanted!r}' if wanted else 'floats'}"
        )
    if gate is not None:
        _check_weight("gate", gate, device)
        if gate.shape != weight.shape or _format_of(gate) != _format_of(weight):
            raise ValueError(f"gate must match weight, which is {_format_of(weight)} of shape {list(weight.shape)}")
    elif gate_bias is not None:
        raise ValueError("gate_bias needs a gate")
    check_choice("activation", activation, [*ACTIVATIONS, None])
    shape = (*x.shape[:-1], columns)
    bias, gate_bias = (
        None if shift is None else readable(name, shift, FLOATS, outputs, device).contiguous()
        for name, shift in (("bias", bias), ("gate_bias", gate_bias))
    )
    residual = optional("residual", residual, FLOATS, shape, device)
    result = output("out", out, shape, x.dtype, device)
    if out is not None:
        check_apart("out", out, x=x, bias=bias, gate_bias=gate_bias, offsets=offsets)
        check_apart("out", out, or_same=True, residual=residual)
    inputs = x if isinstance(x, QuantizedRows) else as_matrix(x)
    _linear(
        inputs, weight, bias, gate, gate_bias, activation, as_matrix(residual), offsets, output_matrix("out", result)
    )
    return result
