"""Mixtures of experts.

A rank owns the sorted rows of `expert_size` experts from `start_expert_id`. Indices and `cusum_token_count` count all
ranks' rows, but a buffer of activations starts with this rank's first.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import QuantizedTensor
from ...ops.internal import (
    FLOAT32,
    FLOATS,
    INDICES,
    check,
    check_apart,
    check_choice,
    check_range,
    check_rows,
    guarded,
    optional,
    summed_in_blocks,
)
from ...parallel import Communicator
from ._arguments import (
    INT8,
    activation_of,
    check_integer,
    check_output,
    deliver,
    halves,
    refuse,
    renaming_errors,
    token_view,
)
from ._lengths import counts, indices, lengths_of, offsets_of
from ._routing import moe_softmax_topk
from ._rows import activated, codes_and_scales, rows_over
from ._weights import coded_experts

_MODES = "silu", "gelu"


def _owned(cusum: Tensor | None, start: int, size: int, rows: int, device: torch.device) -> tuple[int, Tensor | None]:
    """Returns this rank's first sorted row, and its experts' offsets from there, in a buffer of `rows`."""
    if cusum is None:
        return 0, None
    sizes = lengths_of("cusum_token_count", cusum, None, device)
    check_integer("start_expert_id", start, 0, len(sizes))
    check_integer("expert_size", size, 0, len(sizes) - start)
    return int(cusum[start]), offsets_of("cusum_token_count", sizes[start : start + size], size, rows, device)


def _check_bias(bias: Tensor | None, offsets: Tensor | None, input: Tensor) -> None:
    if offsets is None:
        refuse("without cusum_token_count", bias=bias)
    elif bias is not None:
        check("bias", bias, FLOATS, (len(offsets) - 1, input.shape[-1]), input.device)


def _check_reach(first: int, offsets: Tensor | None, name: str, rows: int) -> None:
    if offsets is not None and (last := first + int(offsets[-1])) > rows:
        raise ValueError(f"cusum_token_count reaches row {last}, but {name} has only {rows}")


@guarded
def moe_expand_input(
    input: Tensor,
    gather_idx: Tensor,
    cusum_token_count: Tensor | None = None,
    start_expert_id: int = 0,
    expert_size: int = 0,
) -> Tensor:
    """input[gather_idx], [T * k, C]. With `cusum_token_count`, only this rank's rows, from row 0, and then zeros."""
    check("input", input, (*FLOATS, *INT8), (None, None))
    check("gather_idx", gather_idx, INDICES, (None,), input.device)
    first, offsets = _owned(cusum_token_count, start_expert_id, expert_size, len(gather_idx), input.device)
    _check_reach(first, offsets, "gather_idx", len(gather_idx))
    count = len(gather_idx) if offsets is None else int(offsets[-1])
    result = input.new_empty(len(gather_idx), input.shape[1])
    result[count:] = 0
    with renaming_errors(indices="gather_idx"):
        ops.get_rows(input, gather_idx[first : first + count], out=result[:count])
    return result


def _from_position(gather_index: Tensor, position: Tensor, offsets: Tensor) -> Tensor:
    """Returns the indices of this rank's rows, padded to the original number."""
    first = int(counts("gather_index_start_position", position, 1, gather_index.device))
    count = int(offsets[-1])
    if first + count > len(gather_index):
        raise ValueError(f"gather_index_start_position and token_count reach row {first + count}, past gather_index")
    return torch.nn.functional.pad(gather_index[first : first + count], (0, len(gather_index) - count))


@guarded
def moe_quantize(
    x: Tensor,
    smooth: Tensor,
    zero: Tensor | None = None,
    token_count: Tensor | None = None,
    gather_index: Tensor | None = None,
    gather_index_start_position: Tensor | None = None,
    output: Tensor | None = None,
    output_scale: Tensor | None = None,
    dynamic_quant: bool = True,
    act_mode: str = "none",
    active_coef: float = 1.0,
    is_gated: bool = False,
    quant_type: torch.dtype = torch.int8,
) -> tuple[Tensor, ...]:
    """Quantises `x` or `x[gather_index]` times `smooth`, which is [C], or [G, C] for runs of `token_count` [G] rows.

    Returns (int8, the rows' scales) or, without `dynamic_quant`, (int8,). Rows after the last run are not computed.
    An activation comes first, as in `active`.
    """
    refuse("because quantisation is symmetric", zero=zero)
    check_choice("quant_type", quant_type, INT8)
    x = activated(x, act_mode, active_coef, is_gated)
    check("smooth", smooth, FLOATS)
    device = x.device
    shape = x.shape
    tokens = gather_index
    if tokens is not None:
        check("gather_index", tokens, INDICES, (None,), device)
        shape = torch.Size((len(tokens), x.shape[-1]))
    offsets = None if token_count is None else offsets_of("token_count", token_count, None, shape[:-1].numel(), device)
    if gather_index_start_position is not None:
        if tokens is None or offsets is None:
            raise ValueError("gather_index_start_position needs gather_index and token_count")
        tokens = _from_position(tokens, gather_index_start_position, offsets)
    check_output("output", output, shape, device, INT8)
    if output is not None:
        check_apart("output", output, x=x, smooth=smooth, gather_index=gather_index)
    with renaming_errors(tokens="gather_index", scale="smooth"):
        if not dynamic_quant:
            refuse("without dynamic_quant", output_scale=output_scale)
            target = None if token_view(output, 1) is None else output
            return (deliver(ops.quantize(x, smooth, offsets=offsets, tokens=tokens, out=target), output),)
        check_output("output_scale", output_scale, shape[:-1], device, FLOAT32)
        rows = ops.quantize_rows(x, smooth=smooth, offsets=offsets, tokens=tokens, out=rows_over(output, x.dtype))
    return codes_and_scales(rows, output, output_scale)


@guarded
def moe_active(
    input: Tensor,
    act_mode: str,
    is_gated: bool,
    output: Tensor | None = None,
    bias: Tensor | None = None,
    cusum_token_count: Tensor | None = None,
    start_expert_id: int = 0,
    expert_size: int = 0,
) -> Tensor:
    """`active` of `input` [..., C] plus each row's `bias` [expert_size, C].

    `output` may overlap `input`. If gated, it may also be C wide; its first half is then filled and returned.
    """
    check_rows("input", input)
    activation = activation_of(act_mode, _MODES)
    rows = input.reshape(-1, input.shape[-1])
    _, offsets = _owned(cusum_token_count, start_expert_id, expert_size, len(rows), input.device)
    _check_bias(bias, offsets, input)
    x, times = halves("input", rows) if is_gated else (rows, None)
    bias, times_bias = halves("bias", bias) if is_gated and bias is not None else (bias, None)
    shape = (*input.shape[:-1], x.shape[1])
    if is_gated and isinstance(output, Tensor) and output.shape == input.shape:
        output = output[..., : x.shape[1]]
    check_output("output", output, shape, input.device)
    target = token_view(output, 1, x=x, times=times)
    with renaming_errors(out="output"):
        result = ops.activate(x, activation, times=times, bias=bias, times_bias=times_bias, offsets=offsets, out=target)
    return deliver(result.view(shape), output)


@guarded
def moe_combine_result(
    input: Tensor,
    reduce_weight: Tensor,
    gather_ids: Tensor,
    residual: Tensor | None,
    cusum_token_count: Tensor | None,
    start_expert_id: int,
    expert_size: int,
    bias: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """[T, C]: `residual` plus each token's rows of `input` [T * k, C], with their bias, times `reduce_weight` [T, k].

    Only this rank's rows are read. The result overwrites a given `output`.
    """
    check("reduce_weight", reduce_weight, FLOAT32, (None, None))
    total = reduce_weight.numel()
    device = reduce_weight.device
    check("input", input, FLOATS, (total, None), device)
    rows = indices("gather_ids", gather_ids, total, device)
    check_range("gather_ids", rows, 0, total - 1)
    first, offsets = _owned(cusum_token_count, start_expert_id, expert_size, total, device)
    _check_reach(first, offsets, "input", total)
    _check_bias(bias, offsets, input)
    if first:
        rows = (rows - first) % total  # earlier ranks' rows wrap round to beyond the last offset
    rows = rows.reshape(reduce_weight.shape)
    check_output("output", output, (len(rows), input.shape[1]), device)
    target = token_view(output, 1, or_same=False, input=input, residual=residual)
    with renaming_errors(results="input"):
        result = ops.combine_experts(
            input, reduce_weight, rows, offsets=offsets, bias=bias, residual=residual, out=target
        )
    return deliver(result, output)


def _weight_halves(w1: Tensor | QuantizedTensor) -> tuple[Any, Any]:
    if isinstance(w1, Tensor):
        return halves("w1", w1, 1)
    codes = halves("w1", w1.codes, 1)
    scales = halves("w1_scale", w1.scales, 1)
    return replace(w1, codes=codes[0], scales=scales[0]), replace(w1, codes=codes[1], scales=scales[1])


@guarded
def fused_moe(
    hidden_states: Tensor,
    gating_output: Tensor,
    w1: Tensor,
    w2: Tensor,
    bias1: Tensor | None,
    bias2: Tensor | None,
    residual: Tensor | None,
    input_smooth: Tensor | None,
    act_smooth: Tensor | None,
    w1_scale: Tensor | None,
    w2_scale: Tensor | None,
    topk: int,
    renormalize: bool,
    gated: bool,
    act_mode: str,
    start_expert_id: int = 0,
    block_n: int = 0,
    cncl_comm: Any = 0,
    w1_quant_flag: Sequence[int] | None = None,
    w2_quant_flag: Sequence[int] | None = None,
) -> Tensor:
    """Returns this rank's share of a mixture of experts on `hidden_states` [..., C], plus `residual`.

    gating_output: [..., E], the logits of all experts.
    w1, w2: [Es, I * (1 + gated), C] and [Es, C, I], of the experts from `start_expert_id`. With the smooths and the
        scales, they are codes as in `smooth_quant_group_gemm`.
    cncl_comm: a process group, over which the shares are then summed in `block_n` blocks of tokens.
    """
    communicator = None if cncl_comm == 0 else Communicator.over("cncl_comm", cncl_comm)
    check_integer("block_n", block_n)
    check_rows("hidden_states", hidden_states)
    hidden_size = hidden_states.shape[-1]
    device = hidden_states.device
    activation = activation_of(act_mode, _MODES)
    x = hidden_states.reshape(-1, hidden_size)
    check_rows("gating_output", gating_output)
    total = gating_output.shape[-1]
    logits = gating_output.reshape(-1, total)
    if len(logits) != len(x) or logits.device != device:
        raise ValueError(f"gating_output must have a row on {device} for each of the {len(x)} tokens")
    residual = optional("residual", residual, FLOATS, hidden_states.shape, device)

    up: Tensor | QuantizedTensor = w1
    down: Tensor | QuantizedTensor = w2
    given = [part is not None for part in (input_smooth, act_smooth, w1_scale, w2_scale)]
    if all(given):
        up = coded_experts("w1", w1, "w1_scale", w1_scale, "w1_quant_flag", w1_quant_flag, hidden_size)
    elif any(given):
        raise ValueError("input_smooth, act_smooth, w1_scale and w2_scale must all be given, or all be None")
    else:
        refuse("without scales", w1_quant_flag=w1_quant_flag, w2_quant_flag=w2_quant_flag)
        check("w1", w1, FLOATS, (None, None, hidden_size), device)
    bias1 = optional("bias1", bias1, FLOATS, up.shape[:2], device)
    gate, up = _weight_halves(up) if gated else (None, up)
    gate_bias, up_bias = halves("bias1", bias1) if gated and bias1 is not None else (None, bias1)
    local_experts, intermediate_size, _ = up.shape
    if all(given):
        down = coded_experts("w2", w2, "w2_scale", w2_scale, "w2_quant_flag", w2_quant_flag, intermediate_size)
    else:
        check("w2", w2, FLOATS)
    if down.shape != (local_experts, hidden_size, intermediate_size):
        raise ValueError(
            f"w2 must hold {[local_experts, hidden_size, intermediate_size]} values, not {list(down.shape)}"
        )
    if local_experts > total:
        raise ValueError(f"w1 holds {local_experts} experts, but gating_output has only {total}")
    check_integer("start_expert_id", start_expert_id, 0, total - local_experts)

    weights, experts = moe_softmax_topk(logits, topk, renormalize)

    def share(rows: slice) -> Tensor:
        return ops.fused_moe(
            x[rows],
            weights[rows],
            experts[rows],
            up,
            down,
            activation=activation,
            gate=gate,
            up_bias=up_bias,
            gate_bias=gate_bias,
            down_bias=bias2,
            up_smooth=input_smooth,
            down_smooth=act_smooth,
            residual=None if residual is None else residual.reshape(-1, hidden_size)[rows],
            first_expert=start_expert_id,
            total_experts=total,
        )

    with renaming_errors(up="w1", down="w2", down_bias="bias2", up_smooth="input_smooth", down_smooth="act_smooth"):
        block = max(-(-len(x) // block_n), 1) if block_n else None
        result = share(slice(None)) if communicator is None else summed_in_blocks(communicator, len(x), block, share)
    return result.view(hidden_states.shape)
