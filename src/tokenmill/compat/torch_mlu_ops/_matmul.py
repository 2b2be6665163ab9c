"""Matmuls: plain, batched, quantised and grouped."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import QuantizedTensor
from ...ops.internal import CODES, FLOAT32, FLOATS, check, check_choice, guarded, number, optional
from ._arguments import INT8, activation_of, check_output, deliver, refuse, renaming_errors, token_view
from ._lengths import check_bound, offsets_of
from ._weights import check_groups, coded_experts, coded_matrix


def _operands(a: Tensor, b: Tensor, rank: int, trans_a: bool, trans_b: bool) -> tuple[Tensor, Tensor]:
    """Checks the operands, and returns them as views [..., M, K] and [..., K, N]."""
    check("a", a, (*FLOATS, *INT8), (None,) * rank)
    check("b", b, INT8 if a.dtype in INT8 else FLOATS, (*a.shape[:-2], None, None), a.device)
    a = a.mT if trans_a else a
    b = b.mT if trans_b else b
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a has {a.shape[-1]} features, but b takes {b.shape[-2]}")
    return a, b


def _divisor(a: Tensor, a_scale: float, b_scale: float) -> float:
    if a.dtype in FLOATS and (a_scale != 1 or b_scale != 1):
        raise ValueError("a_scale and b_scale apply only to int8 inputs")
    return number("a_scale", a_scale, 0, strictly=True) * number("b_scale", b_scale, 0, strictly=True)


@guarded
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    act_mode: str = "none",
    alpha: float = 1.0,
    beta: float = 0.0,
    fast_act: bool = True,
    approximate: bool = True,
    dtype: torch.dtype | None = None,
    a_scale: float = 1.0,
    b_scale: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = True,
) -> Tensor:
    """act(alpha * (a @ b.T + bias) + beta * c), for `a` [M, K] and `b` [N, K].

    The product of int8 inputs is divided by a_scale * b_scale, and needs `dtype`.
    """
    a, b = _operands(a, b, 2, trans_a, trans_b)
    activation = "gelu_tanh" if act_mode == "gelu" and approximate else activation_of(act_mode)
    if a.dtype in INT8 and dtype is None:
        raise ValueError("dtype is needed for int8 inputs")
    divisor = _divisor(a, a_scale, b_scale)
    if bias is not None:
        check("bias", bias, FLOATS, (1, b.shape[1]) if getattr(bias, "ndim", 1) == 2 else b.shape[1:], a.device)
        bias = bias.flatten() if divisor == 1 else bias.flatten().float() * divisor  # alpha divides it again
    alpha = number("alpha", alpha) / divisor
    with renaming_errors(addend="c"):
        return ops.matmul(a, b, bias, addend=c, alpha=alpha, beta=beta, activation=activation, dtype=dtype)


@guarded
def batch_matmul(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    a_scale: float = 1.0,
    b_scale: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = True,
) -> Tensor:
    """alpha * (a @ b.mT) + beta * c, for `a` [B, M, K] and `b` [B, N, K]. The result overwrites a given `c`."""
    a, b = _operands(a, b, 3, trans_a, trans_b)
    check_output("c", c, (*a.shape[:2], b.shape[2]), a.device)
    alpha = number("alpha", alpha) / _divisor(a, a_scale, b_scale)
    dtype = c.dtype if c is not None else torch.float16 if a.dtype in INT8 else a.dtype
    target = None if token_view(c, 1) is None else c
    with renaming_errors(addend="c", out="c"):
        return deliver(ops.matmul(a, b, addend=c, alpha=alpha, beta=beta, dtype=dtype, out=target), c)


def scaled_sum(alpha: float, residual: Tensor | None, beta: float) -> dict[str, Any]:
    """Returns the options with which `linear` gives alpha * y + beta * residual."""
    alpha = number("alpha", alpha)
    beta = number("beta", beta)
    return {"scale": alpha} | ({} if residual is None else {"residual": residual, "residual_scale": beta})


def _coded_rows(a: Tensor, a_scale: Tensor | None) -> QuantizedTensor:
    if a_scale is None:
        return QuantizedTensor(a, a.new_ones(1, 1, dtype=torch.float32))
    check("a_scale", a_scale, FLOAT32, (len(a),), a.device)
    return QuantizedTensor(a, a_scale[:, None])


def coded_operands(
    a: Tensor, a_scale: Tensor | None, b: Tensor, b_scale: Tensor
) -> tuple[QuantizedTensor, QuantizedTensor]:
    check("a", a, INT8, (None, None))
    check("b", b, INT8, (None, a.shape[1]), a.device)
    return _coded_rows(a, a_scale), coded_matrix("b", b, "b_scale", b_scale)


@guarded
def smooth_quant_matmul(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    act_mode: str = "none",
    alpha: float = 1.0,
    beta: float = 1.0,
    use_hp_active: bool = False,
    output: Tensor | None = None,
) -> Tensor:
    """alpha * act(a @ b.T + bias) + beta * c, for int8 `a` [M, K] and `b` [N, K] times their scales [M] and [N]."""
    x, weight = coded_operands(a, a_scale, b, b_scale)
    check_choice("dtype", dtype, FLOATS)
    check_output("output", output, (len(a), len(b)), a.device, (dtype,))
    options: dict[str, Any] = scaled_sum(alpha, c, beta) | {"dtype": dtype, "out": token_view(output, 1, a=a, c=c)}
    with renaming_errors(x="a", weight="b", residual="c", out="output"):
        return deliver(ops.linear(x, weight, bias, activation=activation_of(act_mode), **options), output)


def _coded_weight(b: Tensor, scale_name: str, scale: Tensor, bits: int) -> QuantizedTensor:
    """Views codes [N, K] or nibbles [N, K / 2], with their scales [N] or [N, G]."""
    check_choice("quant_bit_size", bits, (4, 8))
    check("b", b, INT8 if bits == 4 else CODES, (None, None))
    check(scale_name, scale, FLOATS, (len(b), None) if getattr(scale, "ndim", 1) == 2 else (len(b),), b.device)
    scales = scale if scale.ndim == 2 else scale[:, None]
    check_groups(scale_name, scales.shape[1], b.shape[1] * 8 // bits)
    return QuantizedTensor(b, scales, nibbles=-1 if bits == 4 else None)


@guarded
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    output_dtype: torch.dtype,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    act_mode: str = "none",
    quant_bit_size: int = 8,
    alpha: float = 1.0,
    beta: float = 1.0,
    use_hp_active: bool = False,
) -> Tensor:
    """alpha * act((a * a_scale) @ (b * b_scale).T + bias) + beta * c.

    `a` [M, K] is floats, or int8 or FP8 with scales [M]. `b` is int8 or FP8 [N, K], or int4 [N, K / 2], with scales
    [N] or [N, G].
    """
    weight = _coded_weight(b, "b_scale", b_scale, quant_bit_size)
    check("a", a, (*FLOATS, *CODES), (None, weight.shape[1]), b.device)
    check_choice("output_dtype", output_dtype, FLOATS)
    if is_float := a.dtype in FLOATS:
        refuse("for floats", a_scale=a_scale)
    x = a if is_float else _coded_rows(a, a_scale)
    options: dict[str, Any] = scaled_sum(alpha, c, beta) | {"dtype": output_dtype, "weight_only": is_float}
    with renaming_errors(x="a", weight="b", residual="c"):
        return ops.linear(x, weight, bias, activation=activation_of(act_mode), **options)


@guarded
def weight_only_quant_matmul(
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    act_mode: str = "none",
    quant_bit_size: int = 8,
    alpha: float = 1.0,
    beta: float = 1.0,
    use_hp_active: bool = False,
) -> Tensor:
    """alpha * act(a @ (b * scale).T + bias) + beta * c, for floats `a` [M, K] and `scale` [N] or [N, G].

    `b` is int8 [N, K], or int4 [N, K / 2].
    """
    refuse("because quantisation is symmetric", zero=zero)
    weight = _coded_weight(b, "scale", scale, quant_bit_size)
    check("a", a, FLOATS, (None, weight.shape[1]), b.device)
    options = scaled_sum(alpha, c, beta)
    with renaming_errors(x="a", weight="b", residual="c"):
        return ops.linear(a, weight, bias, activation=activation_of(act_mode), weight_only=True, **options)


def _expanded(a: Tensor, expand_idx: Tensor | None) -> Tensor:
    with renaming_errors(indices="expand_idx"):
        return a if expand_idx is None else ops.get_rows(a, expand_idx)


def _grouped(
    x: Tensor | QuantizedTensor,
    weight: Tensor | QuantizedTensor,
    m_list: Tensor,
    c: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    bounds: dict[str, int | None],
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    experts, columns, _ = weight.shape
    rows = x.shape[0]
    device = x.device
    offsets = offsets_of("m_list", m_list, experts, rows, device)
    for name, bound in bounds.items():
        if bound not in (None, 0):
            check_bound(name, bound, m_list)
    alpha, beta = (optional(name, v, FLOAT32, (experts,), device) for name, v in (("alpha", alpha), ("beta", beta)))
    c = optional("c", c, FLOATS, (rows, columns), device)
    options: dict[str, Any] = {} if c is None or beta is None else {"residual": c, "residual_scale": beta}
    options["scale"] = 1.0 if alpha is None else alpha
    with renaming_errors(x="a", weight="b"):
        if alpha is None or bias is None:
            return ops.grouped_linear(x, weight, offsets, bias, dtype=dtype, **options)
        # The product's own bias would be multiplied by alpha.
        sums = ops.grouped_linear(x, weight, offsets, dtype=torch.float32, **options)
        return ops.activate(sums, None, bias=bias, offsets=offsets, out=torch.zeros_like(sums, dtype=dtype))


@guarded
def group_gemm(
    a: Tensor,
    b: Tensor,
    m_list: Tensor,
    expand_idx: Tensor | None,
    c: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    max_m: int | None = None,
    bias: Tensor | None = None,
    *,
    max_in_group_list: int | None = None,
    trans_a: bool = False,
    trans_b: bool = True,
) -> Tensor:
    """alpha[e] * (a @ b[e].T) + beta[e] * c + bias[e], for runs of `m_list` [E] rows of `a` or of `a[expand_idx]`.

    `b` is [E, N, K], or [E, K, N] without `trans_b`. Rows after the last run are zeros. No run is longer than `max_m`
    or `max_in_group_list`, where None and 0 promise nothing.
    """
    check_choice("trans_a", trans_a, (False,))
    check("a", a, FLOATS, (None, None))
    check("b", b, FLOATS, (None, None, a.shape[1]) if trans_b else (None, a.shape[1], None), a.device)
    bounds = {"max_m": max_m, "max_in_group_list": max_in_group_list}
    return _grouped(_expanded(a, expand_idx), b if trans_b else b.mT, m_list, c, alpha, beta, bounds, bias, a.dtype)


@guarded
def smooth_quant_group_gemm(
    a: Tensor,
    b: Tensor,
    m_list: Tensor,
    expand_idx: Tensor | None,
    c: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    a_scale: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    max_m: int | None = None,
    bias: Tensor | None = None,
    quant_flag: Sequence[int] | None = None,
    *,
    d: Tensor | None = None,
) -> Tensor:
    """`group_gemm` of int8 `a`, with `a_scale` for each row after expansion, and `b_scale` [E, N] or [G, E, N].

    `b` is int8 [E, N, K], int4 [E, N, K / 2], or flat bytes whose E * G widths `quant_flag` lists. The result
    overwrites a given `d`.
    """
    check("a", a, INT8, (None, None))
    check_choice("dtype", dtype, FLOATS)
    weight = coded_experts("b", b, "b_scale", b_scale, "quant_flag", quant_flag, a.shape[1])
    x = _coded_rows(_expanded(a, expand_idx), a_scale)
    check_output("d", d, (x.shape[0], weight.shape[1]), a.device, (dtype,))
    return deliver(_grouped(x, weight, m_list, c, alpha, beta, {"max_m": max_m}, bias, dtype), d)


@guarded
def preload(weight: Tensor, size: int) -> None:
    """Asks the processor to cache the first `size` bytes of a contiguous weight."""
    ops.preload(weight, size)
