"""Matmuls fused with an all-reduce. `cncl_comm` is a `torch.distributed` process group.

Each rank's `bias` and `c` enter the sum.
"""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.internal import FLOATS, check, check_choice, guarded
from ._arguments import check_integer, renaming_errors
from ._attention import flash_attention
from ._matmul import coded_operands, scaled_sum
from ._weights import coded_matrix


def _block(name: str, rows: int) -> int | None:
    check_integer(name, rows)
    return rows or None


@guarded
def matmul_allreduce(
    cncl_comm: Any,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    block_m: int = 0,
) -> Tensor:
    """Returns the sum over ranks of alpha * (a @ b.T + bias) + beta * c, for floats `a` [M, K] and `b` [N, K]."""
    check("b", b, FLOATS)
    options = scaled_sum(alpha, None if beta == 0 else c, beta)
    with renaming_errors(group="cncl_comm", x="a", weight="b", residual="c"):
        return ops.linear_all_reduce(cncl_comm, a, b, bias, block=_block("block_m", block_m), **options)


@guarded
def smooth_quant_matmul_allreduce(
    cncl_comm: Any,
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    block_m: int = 0,
) -> Tensor:
    """Returns the sum over ranks of `smooth_quant_matmul`, without an activation."""
    x, weight = coded_operands(a, a_scale, b, b_scale)
    block = _block("block_m", block_m)
    check_choice("dtype", dtype, FLOATS)
    with renaming_errors(group="cncl_comm", x="a", weight="b", residual="c"):
        return ops.linear_all_reduce(cncl_comm, x, weight, bias, dtype=dtype, block=block, **scaled_sum(alpha, c, beta))


@guarded
def flash_attn_sq_mm_allreduce(
    cncl_comm: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_kv: Tensor | None,
    alibi_slope: Tensor | None,
    attn_bias: Tensor | None,
    smooth: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    max_seq_len_q: int,
    max_seq_len_kv: int,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    compute_dtype: torch.dtype = torch.float,
    block_seq: int = 0,
) -> Tensor:
    """`flash_attention`, quantised by token after `smooth`, times the int8 `weight`, and summed. Returns [T, N]."""
    check("smooth", smooth, FLOATS)
    coded = coded_matrix("weight", weight, "weight_scale", weight_scale)
    block = _block("block_seq", block_seq)
    output = flash_attention(
        q,
        k,
        v,
        out=None,
        cu_seq_lens_q=cu_seq_lens_q,
        cu_seq_lens_kv=cu_seq_lens_kv,
        alibi_slope=alibi_slope,
        attn_bias=attn_bias,
        max_seq_len_q=max_seq_len_q,
        max_seq_len_kv=max_seq_len_kv,
        softmax_scale=softmax_scale,
        is_causal=is_causal,
        window_size_left=window_size_left,
        window_size_right=window_size_right,
        compute_dtype=compute_dtype,
    )
    with renaming_errors(group="cncl_comm"):
        return ops.linear_all_reduce(
            cncl_comm, output.flatten(0, -3).flatten(1), coded, bias, smooth=smooth, block=block
        )
