"""Matrix products. The plain forms hold their weights in whichever float type torch multiplies fastest."""

from functools import partial

import torch
from torch.nn import functional

from ... import ops
from ..machine import fastest_product
from .problem import Benchmark, Problem, codes, normal, positive, size_of


def matmul(dtype: torch.dtype, batch: int, rows: int, depth: int, columns: int) -> Problem:
    a = normal(dtype, batch, rows, depth)
    b = normal(dtype, batch, columns, depth).mT
    fast = fastest_product(dtype)
    held = b.to(fast)
    operations = 2 * a.numel() * columns
    return Problem(
        lambda out: ops.matmul(a, b, out=out), lambda: (a.to(fast) @ held).to(dtype), size_of(a, b), operations, fast
    )


def packed_linear(dtype: torch.dtype, rows: int, depth: int, columns: int, quant: str) -> Problem:
    x = normal(dtype, rows, depth)
    weight = normal(dtype, columns, depth)
    fast = fastest_product(dtype)
    packed = ops.pack_weight(weight, quant)
    held = packed.dequantize(fast)
    return Problem(
        lambda out: ops.linear(x, packed, out=out),
        lambda: functional.linear(x.to(fast), held).to(dtype),
        packed.nbytes + x.nbytes,
        2 * x.numel() * columns,
        torch.int8,
    )


def smooth_quant(dtype: torch.dtype, rows: int, depth: int, columns: int) -> Problem:
    x, weight = (ops.QuantizedTensor(codes(n, depth), positive(n, 1, scale=0.004)) for n in (rows, columns))

    def plain() -> torch.Tensor:
        sums = torch._int_mm(x.codes, weight.codes.T).float()
        return functional.silu(sums.mul_(x.scales).mul_(weight.scales.T), inplace=True).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.linear(x, weight, activation="silu", dtype=dtype, out=out)

    return Problem(ours, plain, size_of(x.codes, weight.codes), 2 * rows * depth * columns, torch.int8)


def weight_only(dtype: torch.dtype, rows: int, depth: int, columns: int) -> Problem:
    """The plain form also starts from the int4 codes, since sparing memory is their purpose."""
    x = normal(dtype, rows, depth)
    fast = fastest_product(dtype)
    weight = ops.QuantizedTensor(codes(columns, depth // 2), positive(columns, depth // 128, scale=0.01), nibbles=-1)

    def plain() -> torch.Tensor:
        values = torch.stack([weight.codes << 4 >> 4, weight.codes >> 4], -1).view(columns, -1, 128).to(fast)
        held = values.mul_(weight.scales[..., None].to(fast)).flatten(1)
        return functional.silu(functional.linear(x.to(fast), held), inplace=True).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.linear(x, weight, activation="silu", weight_only=True, out=out)

    return Problem(ours, plain, size_of(x, weight.codes), 2 * x.numel() * columns, fast)


def project(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x = normal(dtype, tokens, width)
    scale, shift = normal(dtype, 2, width)
    fast = fastest_product(dtype)
    weights = list(normal(dtype, 3, width, width, scale=width**-0.5))
    norm = ops.Norm(scale, shift, 1e-5, True)
    held = [weight.to(fast) for weight in weights]

    def plain() -> list[torch.Tensor]:
        normed = functional.layer_norm(x, (width,), scale, shift).to(fast)
        return [functional.linear(normed, weight).to(dtype) for weight in held]

    return Problem(
        lambda _: ops.project(x, weights, norm=norm), plain, size_of(x, *weights), 6 * tokens * width**2, fast
    )


def feed_forward(dtype: torch.dtype, tokens: int, width: int, inner: int) -> Problem:
    x = normal(dtype, tokens, width)
    scale, shift = normal(dtype, 2, width)
    fast = fastest_product(dtype)
    up, gate = normal(dtype, 2, inner, width, scale=width**-0.5)
    down = normal(dtype, width, inner, scale=inner**-0.5)
    held = [weight.to(fast) for weight in (up, gate, down)]
    norm = ops.Norm(scale, shift, 1e-5, True)

    def plain() -> torch.Tensor:
        normed = functional.layer_norm(x, (width,), scale, shift).to(fast)
        hidden = functional.silu(functional.linear(normed, held[1]), inplace=True).mul_(
            functional.linear(normed, held[0])
        )
        return torch.addmm(x.to(fast), hidden, held[2].T).to(dtype)

    def ours(out: torch.Tensor | None) -> torch.Tensor:
        return ops.feed_forward(x, up, down, gate=gate, norm=norm, residual=x, out=out)

    return Problem(ours, plain, size_of(x, up, gate, down), 6 * tokens * width * inner, fast)


_MATMULS = [(1, 1, 32, 32), (1, 1, 4096, 11008), (2, 1024, 1600, 6400), (1, 1024, 4096, 11008), (1, 256, 6144, 24576)]
_QUANTIZED = [(1, 128, 32), (1, 4096, 14336), (16, 4096, 14336), (1024, 4096, 14336), (512, 5120, 13824)]
_SHAPE = "rows depth columns"
TABLE = [
    Benchmark("matmul", matmul, "batch rows depth columns", _MATMULS, True),
    *(
        Benchmark(f"linear_{quant}", partial(packed_linear, quant=quant), _SHAPE, _QUANTIZED[:4])
        for quant in ("q8_0", "q4_0")
    ),
    Benchmark("linear_smoothquant", smooth_quant, _SHAPE, _QUANTIZED),
    Benchmark("linear_weight_only", weight_only, _SHAPE, _QUANTIZED, True),
    Benchmark("project", project, "tokens width", [(1, 32), (1024, 1600), (1024, 4096), (256, 8192)], True),
    Benchmark(
        "feed_forward",
        feed_forward,
        "tokens width inner",
        [(1, 32, 32), (1024, 1600, 6400), (512, 4096, 11008), (64, 8192, 28672)],
        True,
    ),
]
