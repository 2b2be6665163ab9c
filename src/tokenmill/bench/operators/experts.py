"""Mixtures of experts."""

import torch
from torch.nn import functional

from ... import ops
from ..machine import fastest_product
from .problem import Benchmark, Problem, by_row, codes, normal, positive, size_of


def _choices(tokens: int, count: int, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    return ops.route(torch.randn(tokens, count), top_k, normalize="chosen")


def gating(dtype: torch.dtype, tokens: int, width: int, count: int) -> Problem:
    x = normal(dtype, tokens, width)
    weight = torch.randn(count, width)
    return Problem(
        lambda out: ops.linear(x, weight, dtype=torch.float32, out=out),
        lambda: functional.linear(x.float(), weight),
        size_of(x, weight),
        2 * x.numel() * count,
    )


def route(dtype: torch.dtype, tokens: int, count: int, top_k: int, groups: int) -> Problem:
    logits = normal(dtype, tokens, count)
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

    return Problem(ours, plain, logits.nbytes + 8 * tokens * top_k)


def sort_by_expert(dtype: torch.dtype, tokens: int, count: int, top_k: int) -> Problem:
    experts = _choices(tokens, count, top_k)[1]

    def plain() -> tuple[torch.Tensor, ...]:
        order = experts.flatten().argsort(stable=True)
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order))).view(tokens, top_k)
        return order // top_k, rows, functional.pad(experts.flatten().bincount(minlength=count).cumsum(0), (1, 0))

    return Problem(lambda _: ops.sort_by_expert(experts, count), plain, 3 * experts.nbytes)


def expand(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x = normal(dtype, tokens, width)
    order = ops.sort_by_expert(_choices(tokens, 32, 5)[1], 32).tokens
    return Problem(lambda out: ops.embedding(order, x, out=out), lambda: x.index_select(0, order), 6 * x.nbytes)


def _sorted(tokens: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """(token of each row, offsets, expert of each row)"""
    order, _, offsets = ops.sort_by_expert(_choices(tokens, 32, 5)[1], 32)
    return order, offsets, torch.arange(32).repeat_interleave(offsets.diff())


def quantize(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x = normal(dtype, tokens, width)
    smooth = positive(32, width)
    order, offsets, experts = _sorted(tokens)
    return Problem(
        lambda out: ops.quantize_rows(x, smooth=smooth, offsets=offsets, tokens=order, out=out),
        lambda: by_row(smooth.index_select(0, experts).mul_(x.index_select(0, order))),
        x.nbytes + 5 * x.numel(),
    )


def activate(dtype: torch.dtype, tokens: int, inner: int) -> Problem:
    both = normal(dtype, 5 * tokens, 2 * inner)
    biases = normal(dtype, 32, 2 * inner)
    _, offsets, experts = _sorted(tokens)
    x, times = both.chunk(2, -1)
    bias, times_bias = biases.chunk(2, -1)

    def plain() -> torch.Tensor:
        first, second = biases.index_select(0, experts).add_(both).chunk(2, -1)
        return functional.silu(first).mul_(second)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.activate(x, "silu", times=times, bias=bias, times_bias=times_bias, offsets=offsets, out=out)

    return Problem(ours, plain, 3 * x.nbytes)


def combine(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    results = normal(dtype, 5 * tokens, width)
    residual = normal(dtype, tokens, width)
    weights, experts = _choices(tokens, 32, 5)
    rows = ops.sort_by_expert(experts, 32).rows
    narrow = weights.to(dtype)
    return Problem(
        lambda out: ops.combine_experts(results, weights, rows, residual=residual, out=out),
        lambda: functional.embedding_bag(rows, results, per_sample_weights=narrow, mode="sum").add_(residual),
        results.nbytes + 2 * residual.nbytes,
    )


def fused_moe(dtype: torch.dtype, tokens: int, width: int, inner: int, count: int, top_k: int) -> Problem:
    """Unpacked int8 weights with SmoothQuant, against a loop over the same experts in float32."""
    shapes = (inner, width), (inner, width), (width, inner)
    up, gate, down = (
        ops.QuantizedTensor(codes(count, *s), positive(count, s[0], 1, scale=s[1] ** -0.5 / 30)) for s in shapes
    )
    x = normal(dtype, tokens, width)
    weights, experts = _choices(tokens, count, top_k)
    smooth = (torch.ones(count, width), torch.ones(count, inner))
    held = [ops.dequantize(w) for w in (up, gate, down)]

    def plain() -> torch.Tensor:
        total = torch.zeros(tokens, width)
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

    each = 3 * width * inner
    return Problem(ours, plain, len(experts.unique()) * each, 2 * tokens * top_k * each, torch.int8)


def mul_mat_id(dtype: torch.dtype, tokens: int, width: int, columns: int, count: int) -> Problem:
    weight = ops.pack_experts(normal(dtype, count, columns, width), "q4_0")
    x = normal(dtype, tokens, 1, width)
    experts = _choices(tokens, count, 2)[1]
    fast = fastest_product(dtype)
    held = weight.dequantize(fast)

    def plain() -> torch.Tensor:
        result = torch.empty(tokens, 2, columns, dtype=fast)
        for e in experts.unique().tolist():
            rows, choices = (experts == e).nonzero(as_tuple=True)
            result[rows, choices] = x[rows, 0].to(fast) @ held[e].T
        return result.to(dtype)

    moved = weight.nbytes // count * len(experts.unique())
    return Problem(lambda _: ops.mul_mat_id(weight, x, experts), plain, moved, 4 * x.numel() * columns, torch.int8)


_ROUTES = [(1, 32, 5, 1), (32768, 32, 5, 1), (72, 160, 6, 8), (32768, 160, 6, 8)]
_MOE = [(1, 32, 32, 4, 2), *((tokens, 8192, 1024, 32, 5) for tokens in (1, 72, 490, 2048))]
TABLE = [
    Benchmark(
        "moe_gating",
        gating,
        "tokens width experts",
        [(1, 128, 32), (16, 8192, 32), (512, 8192, 32), (8192, 8192, 32)],
        True,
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
