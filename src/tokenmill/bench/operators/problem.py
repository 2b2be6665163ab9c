"""What a benchmark consists of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import ops

TINY = 0  # the index of the shape that shows the cost of a call itself


class Problem(NamedTuple):
    """An operator and its plain form, which both return a result. `ours` writes into an earlier one if it can."""

    ours: Callable[[Any], Any]
    plain: Callable[[], Any] | Sequence[Callable[[], Any]]  # of several, the fastest counts
    moved: int  # bytes that must be read or written
    operations: int = 0
    arithmetic: torch.dtype = torch.float32  # whose `matmul_rate` is the limit


class Benchmark(NamedTuple):
    name: str
    build: Callable[..., Problem]  # takes a dtype, then a shape
    dimensions: str
    shapes: Sequence[tuple[int, ...]]
    float_product: bool = False  # mostly a plain product, which torch already does well
    fusion: bool = False  # a chain of simple steps, which torch.compile can fuse too


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> torch.Tensor:
    """Repeats a short run of random values, which is quicker than drawing gigabytes."""
    values = torch.empty(shape, dtype=dtype)
    run = (torch.randn(min(values.numel(), 1_000_003)) * scale).to(dtype)
    for part in values.view(-1).split(max(len(run), 1)):
        part.copy_(run[: len(part)])
    return values


def codes(*shape: int) -> torch.Tensor:
    return normal(torch.int8, *shape, scale=30)


def positive(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.rand(shape) + 0.5) * scale


def size_of(*tensors: torch.Tensor) -> int:
    return sum(x.nbytes for x in tensors)


def to_int8(x: torch.Tensor) -> torch.Tensor:
    return x.round_().clamp_(-128, 127).to(torch.int8)


def by_row(x: torch.Tensor, top: float = 127.0) -> ops.QuantizedTensor:
    """Quantises each row with a dynamic scale, in plain PyTorch."""
    scales = x.abs().amax(-1, keepdim=True).float() / top
    return ops.QuantizedTensor((x / scales).round_().to(torch.int8), scales)
