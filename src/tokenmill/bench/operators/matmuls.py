"""Benchmarks of matmuls. The plain forms hold their weights in whichever float type torch multiplies fastest."""

from functools import partial

import torch
from torch.nn import functional

from ... import ops
from ..machine import fastest_matmul_dtype
from .problem import Benchmark, Problem, codes, normal, positive, size_of


def matmul(dtype: torch.dtype, batch: int, rows: int, in_features: int, out_features: int) -> Problem:
    a = normal(dtype, batch, rows, in_features)
    b = normal(dtype, batch, out_features, in_features).mT
    fast = fastest_matmul_dtype(dtype)
    held = b.to(fast)
    operations = 2 * a.numel() * out_features
    return Problem(
        ours=lambda out: ops.matmul(a, b, out=out),
        plain=lambda: (a.to(fast) @ held).to(dtype),
        moved=size_of(a, b),
        operations=operations,
        arithmetic=fast,
    )


def packed_linear(dtype: torch.dtype, rows: int, in_features: int, out_features: int, quant: str) -> Problem:
    x = normal(dtype, rows, in_features)
    weight = normal(dtype, out_features, in_features)
    fast = fastest_matmul_dtype(dtype)
    packed = ops.pack_weight(weight, quant)
    held = packed.dequantize(fast)
    return Problem(
        ours=lambda out: ops.linear(x, packed, out=out),
        plain=lambda: functional.linear(x.to(fast), held).to(dtype),
        moved=packed.nbytes + x.nbytes,
        operations=2 * x.numel() * out_features,
        arithmetic=torch.int8,
    )


def smooth_quant(dtype: torch.dtype, rows: int, in_features: int, out_features: int) -> Problem:
    x, weight = (ops.QuantizedTensor(codes(n, in_features), positive(n, 1, scale=0.004)) for n in (rows, out_features))

    def plain() -> torch.Tensor:
        sums = torch._int_mm(x.codes, weight.codes.T).float()
        return functional.silu(sums.mul_(x.scales).mul_(weight.scales.T), inplace=True).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.linear(x, weight, activation="silu", dtype=dtype, out=out)

    return Problem(
        ours=ours,
        plain=plain,
        moved=size_of(x.codes, weight.codes),
        operations=2 * rows * in_features * out_features,
        arithmetic=torch.int8,
    )


def weight_only(dtype: torch.dtype, rows: int, in_features: int, out_features: int) -> Problem:
    """Builds a W4A16 matmul. The plain form also starts from the int4 codes, since sparing memory is their purpose."""
    x = normal(dtype, rows, in_features)
    fast = fastest_matmul_dtype(dtype)
    weight = ops.QuantizedTensor(
        codes(out_features, in_features // 2), positive(out_features, in_features // 128, scale=0.01), nibbles=-1
    )

    def plain() -> torch.Tensor:
        values = torch.stack([weight.codes << 4 >> 4, weight.codes >> 4], -1).view(out_features, -1, 128).to(fast)
        held = values.mul_(weight.scales[..., None].to(fast)).flatten(1)
        return functional.silu(functional.linear(x.to(fast), held), inplace=True).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.linear(x, weight, activation="silu", weight_only=True, out=out)

    return Problem(
        ours=ours, plain=plain, moved=size_of(x, weight.codes), operations=2 * x.numel() * out_features, arithmetic=fast
    )


def project(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    scale, shift = normal(dtype, 2, hidden_size)
    fast = fastest_matmul_dtype(dtype)
    weights = list(normal(dtype, 3, hidden_size, hidden_size, scale=hidden_size**-0.5))
    norm = ops.Norm(scale, shift, 1e-5, centered=True)
    held = [weight.to(fast) for weight in weights]

    def plain() -> list[torch.Tensor]:
        normed = functional.layer_norm(x, (hidden_size,), scale, shift).to(fast)
        return [functional.linear(normed, weight).to(dtype) for weight in held]

    return Problem(
        ours=lambda _: ops.project(x, weights, norm=norm),
        plain=plain,
        moved=size_of(x, *weights),
        operations=6 * tokens * hidden_size**2,
        arithmetic=fast,
    )


def feed_forward(dtype: torch.dtype, tokens: int, hidden_size: int, intermediate_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    scale, shift = normal(dtype, 2, hidden_size)
    fast = fastest_matmul_dtype(dtype)
    up, gate = normal(dtype, 2, intermediate_size, hidden_size, scale=hidden_size**-0.5)
    down = normal(dtype, hidden_size, intermediate_size, scale=intermediate_size**-0.5)
    held = [weight.to(fast) for weight in (up, gate, down)]
    norm = ops.Norm(scale, shift, 1e-5, centered=True)

    def plain() -> torch.Tensor:
        normed = functional.layer_norm(x, (hidden_size,), scale, shift).to(fast)
        hidden = functional.silu(functional.linear(normed, held[1]), inplace=True).mul_(
            functional.linear(normed, held[0])
        )
        return torch.addmm(x.to(fast), hidden, held[2].T).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.feed_forward(x, up, down, gate=gate, norm=norm, residual=x, out=out)

    return Problem(
        ours=ours,
        plain=plain,
        moved=size_of(x, up, gate, down),
        operations=6 * tokens * hidden_size * intermediate_size,
        arithmetic=fast,
    )


_MATMULS = [(1, 1, 32, 32), (1, 1, 4096, 11008), (2, 1024, 1600, 6400), (1, 1024, 4096, 11008), (1, 256, 6144, 24576)]
_QUANTIZED = [(1, 128, 32), (1, 4096, 14336), (16, 4096, 14336), (1024, 4096, 14336), (512, 5120, 13824)]
_SHAPE = "rows depth columns"
TABLE = [
    Benchmark("matmul", matmul, "batch rows depth columns", _MATMULS, float_product=True),
    *(
        Benchmark(f"linear_{quant}", partial(packed_linear, quant=quant), _SHAPE, _QUANTIZED[:4])
        for quant in ("q8_0", "q4_0")
    ),
    Benchmark("linear_smoothquant", smooth_quant, _SHAPE, _QUANTIZED),
    Benchmark("linear_weight_only", weight_only, _SHAPE, _QUANTIZED, float_product=True),
    Benchmark(
        "project", project, "tokens width", [(1, 32), (1024, 1600), (1024, 4096), (256, 8192)], float_product=True
    ),
    Benchmark(
        "feed_forward",
        feed_forward,
        "tokens width inner",
        [(1, 32, 32), (1024, 1600, 6400), (512, 4096, 11008), (64, 8192, 28672)],
        float_product=True,
    ),
]
