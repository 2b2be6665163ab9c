"""Operators that span the ranks of a `torch.distributed` process group. Every rank must make the same call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..formats import Matrix, QuantizedRows, QuantizedTensor
from ..parallel import Communicator
from ._attention import attention, merge_attention
from ._autograd import bar_gradient, guarded, sources_among
from ._checks import FLOATS, INDICES, INT32_MAX, check, check_count, check_range, optional, result_dtype
from ._compound import flattened
from ._experts import Experts, fused_moe
from ._linear import Input, check_input, linear
from ._routing import combine_experts, sort_by_expert
from ._rows import embedding
from ._weights import weight_of

_DEFAULT_BLOCKS = 4
_MIN_DEFAULT_BLOCK_ROWS = 128


def summed_in_blocks(
    communicator: Communicator, rows: int, block: int | None, compute: Callable[[slice], torch.Tensor]
) -> torch.Tensor:
    """All-reduces `compute` over all rows, block by block, so that communication overlaps the next block's work."""
    if block is not None:
        check_count("block", block, INT32_MAX)
    block = block or max(-(-rows // _DEFAULT_BLOCKS), _MIN_DEFAULT_BLOCK_ROWS)
    parts = []
    pending = []
    for start in range(0, max(rows, 1), block):
        parts.append(compute(slice(start, start + block)))
        if rows:
            pending.append(communicator.start_sum(parts[-1].detach()))
    for work in pending:
        communicator.finish(work)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _rows_of(x: Input, rows: slice) -> Input:
    if isinstance(x, QuantizedRows):
        data = x.data[rows]
        return replace(x, data=data, statistics=x.statistics[rows], shape=(len(data), x.shape[-1]))
    if isinstance(x, QuantizedTensor):
        return replace(x, codes=x.codes[rows], scales=x.scales.expand(len(x.codes), -1)[rows])
    return x[rows]


@guarded
def linear_all_reduce(
    group: Any,
    x: Input,
    weight: Matrix,
    bias: torch.Tensor | None = None,
    *,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    residual_scale: float = 1.0,
    smooth: torch.Tensor | None = None,
    weight_only: bool = False,
    dtype: torch.dtype | None = None,
    block: int | None = None,
) -> torch.Tensor:
    """Computes a row parallel `linear` and its all-reduce: each rank holds some of the inputs of `x` and `weight`.

    Each rank's `bias` and `residual` enter the sum, so give them on one rank only.
    block: rows that are summed while the next are computed; by default a quarter of them, and at least 128.

    Returns a new tensor [..., out_features], in `dtype` as from `linear`. The sum is taken in float32.
    """
    communicator = Communicator.over("group", group)
    dtype = result_dtype(dtype, None, check_input(x))
    if isinstance(x, QuantizedTensor) and x.nibbles == -2:
        raise ValueError("x must pair its nibbles along the inputs, so with nibbles=-1")
    shape = (*x.shape[:-1], weight_of("weight", weight, 2, x.device).shape[0])
    residual = optional("residual", residual, FLOATS, shape, x.device)
    count = torch.Size(shape[:-1]).numel()
    terms = None if residual is None else residual.reshape(count, shape[-1])
    matrix = flattened(x) if isinstance(x, QuantizedTensor) else x
    matrix = matrix.reshape(count, x.shape[-1]) if isinstance(matrix, torch.Tensor) else matrix
    options: dict[str, Any] = {
        "scale": scale,
        "residual_scale": residual_scale,
        "smooth": smooth,
        "weight_only": weight_only,
    }

    def compute(rows: slice) -> torch.Tensor:
        own = None if terms is None else terms[rows]
        return linear(_rows_of(matrix, rows), weight, bias, residual=own, dtype=torch.float32, **options)

    return summed_in_blocks(communicator, count, block, compute).view(shape).to(dtype)


@guarded
def ring_attention(
    group: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    softcap: float | None = None,
    lse_out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Computes `attention` with context parallelism: each rank holds one run of every sequence, in order of rank.

    q, k, v: [sequences, own tokens, heads, head_dim]. Runs may differ in length, and may be empty.
    lse_out: float32 [sequences, own tokens, heads].

    Keys and values go round the ranks, each run travelling while the last is attended to, so a rank never holds more
    than two runs beside its own. Returns the results of this rank's queries.
    """
    communicator = Communicator.over("group", group)
    options = dict[str, Any](scale=scale, softcap=softcap)
    check("q", q, FLOATS, (None,) * 4)
    check("k", k, FLOATS, (*q.shape[:2], None, None), q.device)
    check("v", v, (k.dtype,), (*k.shape[:3], None), q.device)
    optional("lse_out", lse_out, (torch.float32,), q.shape[:3], q.device)
    lengths = communicator.gather(torch.tensor([q.shape[1]], device=q.device)).tolist()
    after = (communicator.rank + 1) % communicator.ranks
    before = (communicator.rank - 1) % communicator.ranks
    run = torch.cat([k, v], 3).transpose(0, 1).contiguous()  # [tokens, sequences, heads, both sizes]
    total, lse, part, part_lse = (
        q.new_empty((*q.shape[:3], *size), dtype=torch.float32) for size in (v.shape[3:], (), v.shape[3:], ())
    )
    for hop in range(communicator.ranks):
        origin = (communicator.rank - hop) % communicator.ranks
        work = None
        coming = run
        if hop + 1 < communicator.ranks:  # under a causal mask, no run need go on from the last rank to the first
            leaves = not causal or origin < after
            comes = not causal or hop < communicator.rank
            sent = [0] * communicator.ranks
            received = [0] * communicator.ranks
            sent[after] = len(run) * leaves
            received[before] = lengths[origin - 1] * comes
            coming, work = communicator.start_exchange(run[: sent[after]], sent, received)
        keys, values = run.transpose(0, 1).split_with_sizes([k.shape[3], v.shape[3]], 3)
        if hop == 0:
            attention(q, keys, values, causal=causal, out=total, lse_out=lse, **options)
        elif len(run):
            attention(q, keys, values, causal=False, out=part, lse_out=part_lse, **options)
            sides = [x.flatten(0, 1) for x in (total, lse, part, part_lse)]
            merge_attention(*sides, out=sides[0], lse_out=sides[1])
        if work is not None:
            communicator.finish(work)
        run = coming
    if lse_out is not None:
        lse_out.copy_(lse)
    return total.to(q.dtype)


@guarded
def expert_parallel_moe(
    group: Any,
    x: torch.Tensor,
    weights: torch.Tensor,
    experts: torch.Tensor,
    up: Experts,
    down: Experts,
    *,
    residual: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """Computes `fused_moe` with expert parallelism: each rank has its own tokens and a run of experts, in rank order.

    x, weights, experts, residual: for this rank's tokens, which may be none. `experts` counts over all ranks.
    up, down: this rank's experts. `options` are the activation, gate, biases and smoothing, as in `fused_moe`.

    Each choice's row goes to its expert's rank and its result comes back, to be added in order of choice.
    """
    communicator = Communicator.over("group", group)
    held = weight_of("up", up, 3, None).shape[0]
    check("x", x, FLOATS, (None, None), up.device)
    check("experts", experts, INDICES, (len(x), None), x.device)
    if misplaced := {"first_expert", "total_experts", "out"} & {*options}:
        raise TypeError(f"{misplaced.pop()} is no option of expert_parallel_moe")
    ends = [int(end) for end in experts.aminmax()] if experts.numel() else [0, 0]
    facts = communicator.gather(torch.tensor([[held, *ends]], device=x.device))
    counts = facts[:, 0].tolist()
    check_range("experts", facts[:, 1:], 0, sum(counts) - 1)  # of all ranks, so that none waits for one that has raised
    tokens, rows, offsets = sort_by_expert(experts, sum(counts))
    sizes = offsets.diff()
    asked = communicator.exchange(sizes, counts, [held] * communicator.ranks).view(communicator.ranks, held)
    sent = [int(part.sum()) for part in sizes.split(counts)]
    received = asked.sum(1).tolist()
    arrivals = communicator.exchange(embedding(tokens, x) if len(x) else x, sent, received).float()
    own = torch.arange(held, device=x.device).repeat(communicator.ranks).repeat_interleave(asked.flatten())[:, None]
    results = fused_moe(arrivals, torch.ones(own.shape, device=x.device), own, up, down, **options)
    out = x.new_empty(len(x), results.shape[1])
    combine_experts(communicator.exchange(results, received, sent), weights, rows, residual=residual, out=out)
    bar_gradient("expert_parallel_moe", [out], sources_among([x, results]))  # what arrives has no history
    return out
