"""Matmuls (GEMM and GEMV) with fused epilogues."""

from typing import Any

import torch

from ..formats import Epilogue, Matrix, PackedExperts, QuantizedRows, QuantizedTensor
from ..formats.weights import format_of
from ._activation import ACTIVATION_NAMES
from ._checks import (
    FLOAT32,
    FLOATS,
    as_matrix,
    check,
    check_apart,
    check_choice,
    check_rows,
    number,
    optional,
    output,
    output_matrix,
    readable,
    result_dtype,
)
from ._compound import check_offsets, check_quantized, flattened
from ._dispatch import operator, steps
from ._quantize import quantize_rows
from ._shortcut import shortcut
from ._skipped_rows import zero_rows_of_no_expert
from ._weights import weight_of

Input = torch.Tensor | QuantizedRows | QuantizedTensor

_linear = operator("linear", mutates=["out"], check_values=check_offsets)


@shortcut
def linear(
    x: Input,
    weight: Matrix,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    gate: Matrix | None = None,
    gate_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    residual_scale: float = 1.0,
    smooth: torch.Tensor | None = None,
    weight_only: bool = False,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """scale * y + residual_scale * residual, where y = activation(x @ weight.T + bias) or, with a gate,
    y = activation(x @ gate.T + gate_bias) * (x @ weight.T + bias).

    x: [..., in_features]. Floats meet an integer weight as int8, quantised in the weight's groups. x may also arrive
        quantised: as `QuantizedRows` in those groups or by row, or as any `QuantizedTensor`.
    weight, gate: [out_features, in_features], in one format: floats, a `QuantizedTensor`, or from `pack_weight`, which
        is fastest.
    bias, gate_bias: [out_features].
    activation: as in `activate`.
    residual, out: [..., out_features]; they may be the same tensor.
    smooth: [in_features], for SmoothQuant. x * smooth is quantised with one scale for each token.
    weight_only: x stays as floats, and is not quantised.

    Sums are float32. Returns `out`, or a new tensor in `dtype`: by default x's, or float32 for a `QuantizedTensor`.
    """
    epilogue = Epilogue(
        bias=bias,
        gate_bias=gate_bias,
        activation=activation,
        residual=residual,
        scale=scale,
        residual_scale=residual_scale,
    )
    return multiply(x, weight, epilogue, gate=gate, smooth=smooth, weight_only=weight_only, dtype=dtype, out=out)


def check_input(x: Input) -> torch.dtype:
    """Returns the dtype that a product of `x` has by default."""
    if isinstance(x, QuantizedTensor):
        check_quantized("x", x, None, None)
        return torch.float32
    if not isinstance(x, QuantizedRows):
        check_rows("x", x)
    return x.dtype


def _as_operand(x: Any, weight: Matrix, smooth: Any, weight_only: bool, offsets: Any) -> Input:
    """Returns `x` as a matrix, in a form that `weight` takes."""
    if weight_only or smooth is not None:
        name = "weight_only" if weight_only else "smooth"
        if not isinstance(x, torch.Tensor) or not format_of(weight).bits or (weight_only and smooth is not None):
            raise ValueError(
                f"{name} needs floats for x and a quantised weight, and excludes the other of the two options"
            )
    if smooth is not None:
        x = quantize_rows(x, smooth=smooth, offsets=offsets)
    if isinstance(x, torch.Tensor):
        return as_matrix(x)  # type: ignore[no-any-return]
    if isinstance(x, QuantizedTensor):
        return flattened(x)
    format = format_of(weight)
    if x.group == format.input_group:
        return x  # type: ignore[no-any-return]
    if x.group == "row" and format.bits:
        return QuantizedTensor(x.data[:, : x.shape[-1]], x.statistics[..., 0])
    wanted = f"group {format.input_group!r}" if format.input_group else "floats"
    raise ValueError(f"x is quantised with group {x.group!r}, but weight takes {wanted}")


def _factor(name: str, value: Any, experts: Any, device: torch.device) -> torch.Tensor | float:
    if type(value) is float and value == 1.0:
        return value
    if experts and isinstance(value, torch.Tensor):
        return readable(name, value, FLOAT32, experts, device)
    return number(name, value)


def _checked_epilogue(given: Epilogue, outputs: Any, shape: Any, device: torch.device) -> Epilogue:
    bias, gate_bias, activation, last, residual, scale, residual_scale = given
    check_choice("activation", activation, ACTIVATION_NAMES)
    bias = None if bias is None else readable("bias", bias, FLOATS, outputs, device).contiguous()
    gate_bias = None if gate_bias is None else readable("gate_bias", gate_bias, FLOATS, outputs, device).contiguous()
    scale = _factor("scale", scale, outputs[:-1], device)
    residual_scale = _factor("residual_scale", residual_scale, outputs[:-1], device)
    if residual is None and not (type(residual_scale) is float and residual_scale == 1.0):
        raise ValueError("residual_scale needs a residual")
    residual = as_matrix(optional("residual", residual, FLOATS, shape, device))
    return Epilogue(
        bias=bias,
        gate_bias=gate_bias,
        activation=activation,
        last=last,
        residual=residual,
        scale=scale,
        residual_scale=residual_scale,
    )


def multiply(
    x: Any,
    weight: Any,
    epilogue: Epilogue,
    *,
    gate: Any = None,
    smooth: Any = None,
    weight_only: bool = False,
    offsets: Any = None,
    dtype: Any = None,
    out: Any = None,
    zero_skipped: bool = False,
) -> torch.Tensor:
    """Checks and launches any matmul. With `offsets`, which the caller has checked, the weights are stacks.

    zero_skipped: rows of no expert are zeros in a new result. Otherwise the caller must not read them.
    """
    natural = check_input(x)
    device = x.device
    rank = 2 if offsets is None else 3
    *lead, features = x.shape
    weight = weight_of("weight", weight, rank, device)
    *outputs, in_features = weight.shape
    if features != in_features:
        raise ValueError(f"x has {features} features, but weight takes {in_features}")
    matrix = weight.stacked if isinstance(weight, PackedExperts) else weight
    if gate is not None:
        gate = weight_of("gate", gate, rank, device)
        alike = type(gate) is type(weight) and gate.shape == weight.shape
        gate = gate.stacked if isinstance(gate, PackedExperts) else gate
        if not alike or format_of(gate) != format_of(matrix):
            raise ValueError(
                f"gate must match weight: a {type(weight).__name__} of {format_of(matrix)}, {list(weight.shape)}"
            )
    elif epilogue.gate_bias is not None:
        raise ValueError("gate_bias needs a gate")
    shape = (*lead, outputs[-1])
    checked = _checked_epilogue(epilogue, outputs, shape, device)
    result = output("out", out, shape, result_dtype(dtype, out, natural), device)
    if out is not None:
        check_apart(
            "out", out, x=x, weight=weight, gate=gate, bias=checked.bias, gate_bias=checked.gate_bias, offsets=offsets
        )
        check_apart("out", out, or_same=True, residual=epilogue.residual)
    elif zero_skipped:
        zero_rows_of_no_expert(result, offsets)
    inputs = _as_operand(x, matrix, smooth, weight_only, offsets)
    _linear(inputs, matrix, gate, bool(weight_only), checked, offsets, output_matrix("out", result))
    return result


def _as_codes(x: torch.Tensor) -> Any:
    return QuantizedTensor(x, torch.ones([1] * x.ndim, device=x.device)) if x.dtype == torch.int8 else x


@shortcut
def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    addend: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    activation: str | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """activation(alpha * (a @ b + bias) + beta * addend), for matrices or batches of them.

    a, b: [M, K] and [K, N], or [batch, M, K] and [batch, K, N]; both floats or both int8. Pass `.mT` to transpose.
    bias: [N]. addend: the result's shape; it may be `out`, and is not read if `beta` is 0.

    Returns `out`, or a new tensor in `dtype`: by default a's, or float32 for int8.
    """
    check("a", a, (*FLOATS, torch.int8))
    if a.ndim not in (2, 3) or a.shape[-1] == 0:
        raise ValueError(f"a must be a matrix or a batch of them, with at least one column, not {list(a.shape)}")
    *batch, rows, in_features = a.shape
    check("b", b, FLOATS if a.dtype in FLOATS else (torch.int8,), (*batch, in_features, None), a.device)
    shape = (*batch, rows, b.shape[-1])
    alpha = number("alpha", alpha)
    beta = number("beta", beta)
    bias = optional("bias", bias, FLOATS, shape[-1:], a.device)
    addend = optional("addend", addend, FLOATS, shape, a.device)
    dtype = result_dtype(dtype, out, a.dtype if a.dtype in FLOATS else torch.float32)
    result = output("out", out, shape, dtype, a.device)
    if out is not None:
        check_apart("out", out, a=a, b=b, bias=bias)
        check_apart("out", out, or_same=True, addend=addend)
    check_choice("activation", activation, ACTIVATION_NAMES)
    if 0 in shape:
        return result
    offsets = steps(batch[0] + 1, rows, a.device) if batch else None
    biases = bias.expand(*batch, -1).contiguous() if bias is not None else None
    epilogue = Epilogue(
        bias=biases,
        activation=activation,
        last=True,
        residual=None if beta == 0 else as_matrix(addend),
        scale=alpha,
        residual_scale=beta,
    )
    weight = weight_of("b", _as_codes(b.mT), a.ndim, a.device)
    _linear(_as_codes(as_matrix(a)), weight, None, False, epilogue, offsets, output_matrix("out", result))
    return result
