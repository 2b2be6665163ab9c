"""Benchmarks of the operators that stream rows through memory."""

import torch
from torch.nn import functional

from ... import ops
from .problem import Benchmark, Problem, by_row, codes, normal, positive, size_of, to_int8


def activate(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    return Problem(
        ours=lambda out: ops.activate(x, "gelu", out=out), plain=lambda: functional.gelu(x), moved=2 * x.nbytes
    )


def gated_unit(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x, times = normal(dtype, tokens, 2 * hidden_size).chunk(2, -1)
    return Problem(
        ours=lambda out: ops.activate(x, "silu", times=times, out=out),
        plain=lambda: functional.silu(x).mul_(times),
        moved=3 * x.nbytes,
    )


def layer_norm(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x, residual = normal(dtype, 2, tokens, hidden_size)
    weight, shift = normal(dtype, 2, hidden_size)
    smooth = positive(hidden_size)
    return Problem(
        ours=lambda out: ops.layer_norm(x, weight, shift, residual=residual, quantize="row", smooth=smooth, out=out),
        plain=lambda: by_row(functional.layer_norm(x + residual, (hidden_size,), weight, shift) * smooth),
        moved=2 * x.nbytes + x.numel(),
    )


def rms_norm(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x, residual = normal(dtype, 2, tokens, hidden_size)
    weight, bias = normal(dtype, 2, hidden_size)
    return Problem(
        ours=lambda out: ops.rms_norm(x, weight, bias=bias, residual=residual, out=out),
        plain=lambda: functional.rms_norm((x + residual).add_(bias), (hidden_size,), weight, 1e-6),
        moved=3 * x.nbytes,
    )


def quantize(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    scale = positive(hidden_size, scale=30)
    return Problem(
        ours=lambda out: ops.quantize(x, scale, out=out), plain=lambda: to_int8(x * scale), moved=x.nbytes + x.numel()
    )


def quantize_rows(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    x = normal(dtype, tokens, hidden_size)
    smooth = positive(hidden_size)
    return Problem(
        ours=lambda out: ops.quantize_rows(x, smooth=smooth, out=out),
        plain=lambda: by_row(x * smooth),
        moved=x.nbytes + x.numel(),
    )


def dequantize(dtype: torch.dtype, rows: int, hidden_size: int) -> Problem:
    x = ops.QuantizedTensor(codes(rows, hidden_size), positive(rows, 1).to(dtype))
    moved = rows * hidden_size * (1 + dtype.itemsize)
    return Problem(
        ours=lambda out: ops.dequantize(x, dtype=dtype, out=out),
        plain=lambda: x.codes.to(dtype).mul_(x.scales),
        moved=moved,
    )


def hadamard(dtype: torch.dtype, tokens: int, hidden_size: int, block: int) -> Problem:
    """Builds a Hadamard transform. The plain form multiplies by the two factors of the Kronecker product."""
    x = normal(dtype, tokens, hidden_size)
    inner = min(block & -block, 128)
    outer, last = (ops.hadamard(torch.eye(size)) for size in (block // inner, inner))

    def plain() -> torch.Tensor:
        y = x.float().view(-1, block // inner, inner) @ last
        return (outer @ y if block > inner else y).view(x.shape).to(dtype)

    return Problem(ours=lambda out: ops.hadamard(x, block=block, out=out), plain=plain, moved=2 * x.nbytes)


def get_rows(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    source = normal(dtype, tokens, hidden_size)
    indices = torch.randperm(tokens)
    moved = 2 * source.nbytes
    return Problem(
        ours=lambda out: ops.get_rows(source, indices, out=out),
        plain=lambda: source.index_select(0, indices),
        moved=moved,
    )


def set_rows(dtype: torch.dtype, tokens: int, hidden_size: int) -> Problem:
    source = normal(torch.float32, tokens, hidden_size)
    one, other = normal(dtype, 2, tokens, hidden_size)
    at = torch.randperm(tokens)
    return Problem(
        ours=lambda _: ops.set_rows(one, source, at),
        plain=lambda: other.index_copy_(0, at, source.to(dtype)),
        moved=size_of(source, one),
    )


def acc(dtype: torch.dtype, rows: int, hidden_size: int) -> Problem:
    source = normal(dtype, rows, hidden_size)
    one = normal(dtype, rows, hidden_size + 64)
    other = one.clone()

    def plain() -> torch.Tensor:
        other[:, 64:].add_(source)
        return other

    return Problem(
        ours=lambda _: ops.acc(one, source, (hidden_size + 64,), 64, in_place=True),
        plain=plain,
        moved=3 * source.nbytes,
    )


def preload(dtype: torch.dtype, elements: int) -> Problem:
    weight = normal(dtype, elements)

    def plain() -> None:
        weight[:: 64 // dtype.itemsize].sum()

    return Problem(ours=lambda _: ops.preload(weight), plain=plain, moved=weight.nbytes)


_NORMS = [(1, 128), (490, 8192), (4096, 8192)]
_QUANTIZERS = [(1, 1024), (72, 8192), (4096, 1024), (8192, 8192)]
TABLE = [
    Benchmark("activate", activate, "tokens width", [(5, 1024), (360, 1024), (20480, 1024), (65536, 1024)]),
    Benchmark("gated_unit", gated_unit, "tokens width", [(1, 1024), (360, 1024), (32768, 1024)], fusion=True),
    Benchmark("layer_norm", layer_norm, "tokens width", _NORMS, fusion=True),
    Benchmark("rms_norm", rms_norm, "tokens width", [(1, 128), (25600, 64), (114688, 128), (4096, 8192)], fusion=True),
    Benchmark("quantize", quantize, "tokens width", _QUANTIZERS, fusion=True),
    Benchmark("quantize_rows", quantize_rows, "tokens width", _QUANTIZERS, fusion=True),
    Benchmark("dequantize", dequantize, "rows width", [(1, 128), (16384, 8192)]),
    Benchmark("hadamard", hadamard, "tokens width block", [(1, 128, 128), (18725, 3584, 128), (4096, 3584, 3584)]),
    Benchmark("get_rows", get_rows, "tokens width", [(1, 128), (16384, 4096)]),
    Benchmark("set_rows", set_rows, "tokens width", [(1, 128), (8192, 4096)]),
    Benchmark("acc", acc, "rows width", [(1, 128), (16384, 4096)]),
    Benchmark("preload", preload, "elements", [(100 * 100,), (100 * 100 * 100,)]),
]
