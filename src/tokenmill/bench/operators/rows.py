"""Operators that stream rows through memory."""

import torch
from torch.nn import functional

from ... import ops
from .problem import Benchmark, Problem, by_row, codes, normal, positive, size_of, to_int8


def activate(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x = normal(dtype, tokens, width)
    return Problem(lambda out: ops.activate(x, "gelu", out=out), lambda: functional.gelu(x), 2 * x.nbytes)


def gated_unit(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x, times = normal(dtype, tokens, 2 * width).chunk(2, -1)
    return Problem(
        lambda out: ops.activate(x, "silu", times=times, out=out), lambda: functional.silu(x).mul_(times), 3 * x.nbytes
    )


def layer_norm(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x, residual = normal(dtype, 2, tokens, width)
    weight, shift = normal(dtype, 2, width)
    smooth = positive(width)
    return Problem(
        lambda out: ops.layer_norm(x, weight, shift, residual=residual, quantize="row", smooth=smooth, out=out),
        lambda: by_row(functional.layer_norm(x + residual, (width,), weight, shift) * smooth),
        2 * x.nbytes + x.numel(),
    )


def rms_norm(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x, residual = normal(dtype, 2, tokens, width)
    weight, bias = normal(dtype, 2, width)
    return Problem(
        lambda out: ops.rms_norm(x, weight, bias=bias, residual=residual, out=out),
        lambda: functional.rms_norm((x + residual).add_(bias), (width,), weight, 1e-6),
        3 * x.nbytes,
    )


def quantize(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x = normal(dtype, tokens, width)
    scale = positive(width, scale=30)
    return Problem(lambda out: ops.quantize(x, scale, out=out), lambda: to_int8(x * scale), x.nbytes + x.numel())


def quantize_rows(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    x = normal(dtype, tokens, width)
    smooth = positive(width)
    return Problem(
        lambda out: ops.quantize_rows(x, smooth=smooth, out=out), lambda: by_row(x * smooth), x.nbytes + x.numel()
    )


def dequantize(dtype: torch.dtype, rows: int, width: int) -> Problem:
    x = ops.QuantizedTensor(codes(rows, width), positive(rows, 1).to(dtype))
    moved = rows * width * (1 + dtype.itemsize)
    return Problem(lambda out: ops.dequantize(x, dtype=dtype, out=out), lambda: x.codes.to(dtype).mul_(x.scales), moved)


def hadamard(dtype: torch.dtype, tokens: int, width: int, block: int) -> Problem:
    """The plain form multiplies by the two factors of the Kronecker product."""
    x = normal(dtype, tokens, width)
    inner = min(block & -block, 128)
    outer, last = (ops.hadamard(torch.eye(size)) for size in (block // inner, inner))

    def plain() -> torch.Tensor:
        y = x.float().view(-1, block // inner, inner) @ last
        return (outer @ y if block > inner else y).view(x.shape).to(dtype)

    return Problem(lambda out: ops.hadamard(x, block=block, out=out), plain, 2 * x.nbytes)


def get_rows(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    source = normal(dtype, tokens, width)
    indices = torch.randperm(tokens)
    moved = 2 * source.nbytes
    return Problem(lambda out: ops.get_rows(source, indices, out=out), lambda: source.index_select(0, indices), moved)


def set_rows(dtype: torch.dtype, tokens: int, width: int) -> Problem:
    source = normal(torch.float32, tokens, width)
    one, other = normal(dtype, 2, tokens, width)
    at = torch.randperm(tokens)
    return Problem(
        lambda _: ops.set_rows(one, source, at),
        lambda: other.index_copy_(0, at, source.to(dtype)),
        size_of(source, one),
    )


def acc(dtype: torch.dtype, rows: int, width: int) -> Problem:
    source = normal(dtype, rows, width)
    one = normal(dtype, rows, width + 64)
    other = one.clone()

    def plain() -> torch.Tensor:
        other[:, 64:].add_(source)
        return other

    return Problem(lambda _: ops.acc(one, source, (width + 64,), 64, in_place=True), plain, 3 * source.nbytes)


def preload(dtype: torch.dtype, elements: int) -> Problem:
    weight = normal(dtype, elements)

    def plain() -> None:
        weight[:: 64 // dtype.itemsize].sum()

    return Problem(lambda _: ops.preload(weight), plain, weight.nbytes)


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
