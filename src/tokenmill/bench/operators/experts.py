"""Benchmarks of the operators of a mixture of experts."""

import torch
from torch.nn import functional

from ... import ops
from ..machine import fastest_matmul_dtype
from .problem import Benchmark, Problem, by_row, codes, normal, positive, size_of


def _choices(tokens: int, num_experts: int, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return ops.route(torch.randn(tokens, num_experts), top_k, normalize="chosen")


def gating(dtype: torch.dtype, tokens: int, hidden_size: int, num_experts: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    weight = torch.randn(num_experts, hidden_size)
    return Problem(
        ours=lambda out: ops.linear(x, weight, dtype=torch.float32, out=out),
        plain=lambda: functional.linear(x.float(), weight),
        moved=size_of(x, weight),
        operations=2 * x.numel() * num_experts,
    )


def route(dtype: torch.dtype, tokens: int, num_experts: int, top_k: int, groups: int) -> Problem:
    logits = normal(dtype, tokens, num_experts)
    best = min(groups, 3)

    def plain() -> torch.Tensor:
        scores = logits.softmax(-1, dtype=torch.float32)
        if groups > 1:
            grouped = scores.view(tokens, groups, -1)
            grouped.mul_(torch.zeros(tokens, groups).scatter_(1, grouped.amax(-1).topk(best).indices, 1)[..., None])
        weights = scores.topk(top_k).values
        return weights / weights.sum(-1, keepdim=True)

    def ours(_: object) -> torch.Tensor:
        return ops.route(logits, top_k, groups=groups, best_groups=best, normalize="chosen")[0]

    return Problem(ours=ours, plain=plain, moved=logits.nbytes + 8 * tokens * top_k)


def sort_by_expert(dtype: torch.dtype, tokens: int, num_experts: int, top_k: int) -> Problem:
    experts = _choices(tokens, num_experts, top_k)[1]

    def plain() -> tuple[torch.Tensor, ...]:
        order = experts.flatten().argsort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order))).view(tokens, top_k)
        return order // top_k, rows, functional.pad(experts.flatten().bincount(minlength=num_experts).cumsum(0), (1, 0))

    return Problem(ours=lambda _: ops.sort_by_expert(experts, num_experts), plain=plain, moved=3 * experts.nbytes)


def expand(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    order = ops.sort_by_expert(_choices(tokens, 32, 5)[1], 32).tokens
    return Problem(
        ours=lambda out: ops.embedding(order, x, out=out), plain=lambda: x.index_select(0, order), moved=6 * x.nbytes
    )


def _sorted(tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns (the token of each row, the experts' offsets, the expert of each row), for rows sorted by expert."""
    order, _, offsets = ops.sort_by_expert(_choices(tokens, 32, 5)[1], 32)
    return order, offsets, torch.arange(32).repeat_interleave(offsets.diff())


def quantize(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    smooth = positive(32, hidden_size)
    order, offsets, experts = _sorted(tokens)
    return Problem(
        ours=lambda out: ops.quantize_rows(x, smooth=smooth, offsets=offsets, tokens=order, out=out),
        plain=lambda: by_row(smooth.index_select(0, experts).mul_(x.index_select(0, order))),
        moved=x.nbytes + 5 * x.numel(),
    )


def activate(dtype: torch.dtype, tokens: int, intermediate_size: int) -> Problem:
    both = normal(dtype, 5 * tokens, 2 * intermediate_size)
    biases = normal(dtype, 32, 2 * intermediate_size)
    _, offsets, experts = _sorted(tokens)
    x, times = both.chunk(2, -1)
    bias, times_bias = biases.chunk(2, -1)

    def plain() -> torch.Tensor:
        first, second = biases.index_select(0, experts).add_(both).chunk(2, -1)
        return functional.silu(first).mul_(second)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.activate(x, "silu", times=times, bias=bias, times_bias=times_bias, offsets=offsets, out=out)

    return Problem(ours=ours, plain=plain, moved=3 * x.nbytes)


def combine(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    results = normal(dtype, 5 * tokens, hidden_size)
    residual = normal(dtype, tokens, hidden_size)
    weights, experts = _choices(tokens, 32, 5)
    rows = ops.sort_by_expert(experts, 32).rows
    narrow = weights.to(dtype)
    return Problem(
        ours=lambda out: ops.combine_experts(results, weights, rows, residual=residual, out=out),
        plain=lambda: functional.embedding_bag(rows, results, per_sample_weights=narrow, mode="sum").add_(residual),
        moved=results.nbytes + 2 * residual.nbytes,
    )


def fused_moe(
    dtype: torch.dtype, tokens: int, hidden_size: int, intermediate_size: int, num_experts: int, top_k: int
) -> Problem:
    """Builds a layer of unpacked int8 experts with SmoothQuant, against a loop over the same experts in float32."""
    shapes = (intermediate_size, hidden_size), (intermediate_size, hidden_size), (hidden_size, intermediate_size)
    up, gate, down = (
        ops.QuantizedTensor(codes(num_experts, *s), positive(num_experts, s[0], 1, scale=s[1] ** -0.5 / 30))
        for s in shapes
    )
    x = normal(dtype, tokens, hidden_size)
    weights, experts = _choices(tokens, num_experts, top_k)
    smooth = (torch.ones(num_experts, hidden_size), torch.ones(num_experts, intermediate_size))
    held = [ops.dequantize(w) for w in (up, gate, down)]

    def plain() -> torch.Tensor:
        total = torch.zeros(tokens, hidden_size)
        for e in experts.unique().tolist():
            rows, choices = (experts == e).nonzero(as_tuple=True)
            inputs = x[rows].float()
            hidden = functional.silu(inputs @ held[1][e].T).mul_(inputs @ held[0][e].T)
            total.index_add_(0, rows, (hidden @ held[2][e].T).mul_(weights[rows, choices, None]))
        return total.to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.fused_moe(
            x, weights, experts, up, down, gate=gate, up_smooth=smooth[0], down_smooth=smooth[1], out=out
        )

    each = 3 * hidden_size * intermediate_size
    return Problem(
        ours=ours,
        plain=plain,
        moved=len(experts.unique()) * each,
        operations=2 * tokens * top_k * each,
        arithmetic=torch.int8,
    )


def mul_mat_id(dtype: torch.dtype, tokens: int, hidden_size: int, out_features: int, num_experts: int) -> Problem:
    weight = ops.pack_experts(normal(dtype, num_experts, out_features, hidden_size), "q4_0")
    x = normal(dtype, tokens, 1, hidden_size)
    experts = _choices(tokens, num_experts, 2)[1]
    fast = fastest_matmul_dtype(dtype)
    held = weight.dequantize(fast)

    def plain() -> torch.Tensor:
        result = torch.empty(tokens, 2, out_features, dtype=fast)
        for e in experts.unique().tolist():
            rows, choices = (experts == e).nonzero(as_tuple=True)
            result[rows, choices] = x[rows, 0].to(fast) @ held[e].T
        return result.to(dtype)

    moved = weight.nbytes // num_experts * len(experts.unique())
    return Problem(
        ours=lambda _: ops.mul_mat_id(weight, x, experts),
        plain=plain,
        moved=moved,
        operations=4 * x.numel() * out_features,
        arithmetic=torch.int8,
    )


_ROUTES = [(1, 32, 5, 1), (32768, 32, 5, 1), (72, 160, 6, 8), (32768, 160, 6, 8)]
_MOE = [(1, 32, 32, 4, 2), *((tokens, 8192, 1024, 32, 5) for tokens in (1, 72, 490, 2048))]
TABLE = [
    Benchmark(
        "moe_gating",
        gating,
        "tokens width experts",
        [(1, 128, 32), (16, 8192, 32), (512, 8192, 32), (8192, 8192, 32)],
        float_product=True,
    ),
    Benchmark("route", route, "tokens experts top_k groups", _ROUTES),
    Benchmark("sort_by_expert", sort_by_expert, "tokens experts top_k", [(1, 32, 5), (512, 8, 2), (32767, 32, 5)]),
    Benchmark("moe_expand", expand, "tokens width", [(1, 128), (16, 4096), (16384, 4096)]),
    Benchmark("moe_quantize", quantize, "tokens width", [(1, 128), (72, 8192), (8192, 8192)], fusion=True),
    Benchmark("moe_activate", activate, "tokens inner", [(1, 128), (72, 1024), (6554, 1024)], fusion=True),
    Benchmark("combine_experts", combine, "tokens width", [(1, 128), (16, 8192), (1639, 8192)]),
    Benchmark("fused_moe", fused_moe, "tokens width inner experts top_k", _MOE),
    Benchmark(
        "mul_mat_id",
        mul_mat_id,
        "tokens width columns experts",
        [(1, 32, 32, 4), (1, 4096, 1024, 8), (512, 4096, 1024, 8)],
    ),
]
