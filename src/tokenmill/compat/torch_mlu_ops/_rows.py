"""Activations, norms and quantisers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import SPAN, QuantizedRows
from ...ops.internal import CODES, FLOAT32, FLOATS, check, check_apart, check_choice, check_rows, guarded
from ._arguments import INT8, check_output, deliver, halves, refuse, renaming_errors, token_view
from ._lengths import offsets_of


@guarded
def active(input: Tensor, act_mode: str, is_gated: bool, active_coef: float = 1.0) -> Tensor:
    """Activates `input` [..., C] or, if gated, multiplies its activated first half by its second."""
    check_rows("input", input)
    check_choice("act_mode", act_mode, ("silu", "gelu", "quick_gelu", "swish"))
    if act_mode != "swish" and active_coef != 1 and (act_mode, active_coef) != ("quick_gelu", 1.702):
        raise ValueError(f"active_coef applies only to swish, not to {act_mode}")
    x, times = halves("input", input) if is_gated else (input, None)
    if act_mode != "swish":
        return ops.activate(x, act_mode, times=times)
    with renaming_errors(slope="active_coef"):
        return ops.activate(x, "silu", times=times, slope=active_coef)


def activated(x: Tensor, act_mode: str, active_coef: float, is_gated: bool) -> Tensor:
    """Returns what a quantiser with a fused activation quantises. That is not rounded to the type of `x`."""
    check_rows("x", x)
    if (act_mode, active_coef, is_gated) == ("none", 1, False):
        return x
    with renaming_errors(input="x"):
        return active(x.float(), act_mode, is_gated, active_coef)


def rows_over(out: Tensor | None, dtype: torch.dtype) -> QuantizedRows | None:
    """Lets a kernel quantise straight into `out`, which is possible if its rows need no padding."""
    if out is None or not out.is_contiguous() or out.shape[-1] % SPAN:
        return None
    codes = out.view(-1, out.shape[-1])
    return QuantizedRows(
        data=codes,
        statistics=out.new_zeros(len(codes), 1, 3, dtype=torch.float32),
        shape=tuple(out.shape),
        dtype=dtype,
        group="row",
    )


def codes_and_scales(
    rows: QuantizedRows, out: Tensor | None = None, scale_out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    codes = rows.codes.contiguous() if out is None else deliver(rows.codes, out)
    return codes, deliver(rows.scales[..., 0].contiguous(), scale_out)


def _fused_norm(
    norm: Callable[..., Any],
    x: Tensor,
    store_sum: bool,
    out: Tensor | None,
    dynamic: bool,
    eps: float,
    **given: Tensor | None,
) -> Any:
    check_rows("x", x)
    quantized = given["smooth"] is not None
    if dynamic and not quantized:
        raise ValueError("dynamic_quant needs quant_scale")
    check_output("out", out, x.shape, x.device, INT8 if quantized else FLOATS)
    sums = x.new_empty(x.shape) if store_sum else None
    with renaming_errors(weight="gamma", shift="beta", smooth="quant_scale"):
        if dynamic:
            if out is not None:
                check_apart("out", out, or_same=False, x=x, **given)
            rows = norm(x, eps=eps, sum_out=sums, quantize="row", out=rows_over(out, x.dtype), **given)
            y, scales = codes_and_scales(rows, out)
        else:
            target = None if token_view(out, 1) is None else out
            y = norm(x, eps=eps, sum_out=sums, quantize="static" if quantized else None, out=target, **given)
            y = deliver(y, out)
            scales = None
    results = tuple(result for result in (y, sums, scales) if result is not None)
    return results if len(results) > 1 else y


@guarded
def fused_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    bias: Tensor | None,
    eps: float,
    store_output_before_norm: bool,
    quant_scale: Tensor | None = None,
    out: Tensor | None = None,
    dynamic_quant: bool = False,
) -> Any:
    """Takes the layer norm of h = x + bias + residual, [..., C]. With `quant_scale` [C], it is scaled to int8.

    Returns the result, bare or in a tuple with h (`store_output_before_norm`) and the rows' scales (`dynamic_quant`).
    """
    given = {"weight": gamma, "shift": beta, "bias": bias, "residual": residual, "smooth": quant_scale}
    return _fused_norm(ops.layer_norm, x, store_output_before_norm, out, dynamic_quant, eps, **given)


@guarded
def fused_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    bias: Tensor | None,
    eps: float,
    store_output_before_norm: bool,
    quant_scale: Tensor | None = None,
    out: Tensor | None = None,
    dynamic_quant: bool = False,
) -> Any:
    """Does what `fused_layer_norm` does, without subtracting the mean."""
    given = {"weight": gamma, "shift": beta, "bias": bias, "residual": residual, "smooth": quant_scale}
    return _fused_norm(ops.rms_norm, x, store_output_before_norm, out, dynamic_quant, eps, **given)


@guarded
def quantize(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """Returns x * scale as int8, for `x` [..., C] and `scale` [C]."""
    refuse("because quantisation is symmetric", zero=zero)
    return ops.quantize(x, scale)


@guarded
def per_token_smooth_quantize(
    x: Tensor,
    smooth: Tensor,
    zero: Tensor | None = None,
    token_count: Tensor | None = None,
    act_mode: str = "none",
    active_coef: float = 1.0,
    is_gated: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises x * smooth by token, and returns (int8 [..., C], scales [...]).

    `smooth` is [C], or [G, C] for runs of `token_count` [G] rows. An activation comes first, as in `active`.
    """
    refuse("because quantisation is symmetric", zero=zero)
    x = activated(x, act_mode, active_coef, is_gated)
    check("smooth", smooth, FLOATS)
    rows = x.shape[:-1].numel()
    offsets = None if token_count is None else offsets_of("token_count", token_count, None, rows, x.device)
    return codes_and_scales(ops.quantize_rows(x, smooth=smooth, offsets=offsets))


@guarded
def scaled_quantize(
    input: Tensor,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    scale_ub: Tensor | None = None,
    quant_type: torch.dtype = torch.int8,
    quant_mode: str = "dynamic_per_token",
) -> Any:
    """Quantises `input` [..., C] times `scale`, which is [C] or [1], to int8 or float8_e4m3fn.

    Returns the codes or, by token, (codes, float32 scales [...]). `scale_ub` [1] caps the scales of FP8 tokens.
    """
    refuse("because quantisation is symmetric", zero=zero)
    check_rows("input", input)
    check_choice("quant_type", quant_type, CODES)
    check_choice("quant_mode", quant_mode, ("dynamic_per_token", "static_per_tensor", "static_per_channel"))
    is_static = quant_mode != "dynamic_per_token"
    if is_static or quant_type in INT8:
        refuse("unless FP8 is quantised by token", scale_ub=scale_ub)
    width = input.shape[-1]
    if is_static or scale is not None:
        check("scale", scale, FLOAT32, (1 if getattr(scale, "shape", ()) == (1,) else width,), input.device)
    factors = input.new_ones(width, dtype=torch.float32) if scale is None else scale.expand(width).contiguous()
    if is_static:
        return ops.quantize(input, factors, dtype=quant_type)
    if quant_type in INT8:
        return codes_and_scales(ops.quantize_rows(input, smooth=factors))
    smoothed = ops.mul(input.float(), factors)
    scales = smoothed.abs().amax(-1, keepdim=True) / torch.finfo(quant_type).max
    if scale_ub is not None:
        check("scale_ub", scale_ub, FLOAT32, (1,), input.device)
        scales = scales.minimum(scale_ub)
    codes = ops.quantize(smoothed / scales.where(scales > 0, 1), torch.ones_like(factors), dtype=quant_type)
    return codes, scales[..., 0]
