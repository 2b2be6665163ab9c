"""The limits of this machine."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ..formats.memory import large_zeros
from ..host import processor_name
from ..kernels.cpu import runtime
from ..kernels.cpu.bandwidth import partial_sums


def _best_seconds(call: Callable[[], object], passes: int) -> float:
    fastest = float("inf")
    for _ in range(passes):
        start = time.perf_counter()
        call()
        fastest = min(fastest, time.perf_counter() - start)
    return fastest


def read_bandwidth(threads: int) -> float:
    """Bytes per second from memory: the best of several passes over 1 GB, with one to four streams a thread."""
    data = large_zeros((256, 1 << 20), torch.int32).fill_(1)
    with runtime.configured(fixed_threads=threads):
        return data.nbytes / min(_best_seconds(functools.partial(partial_sums, data, n), 4) for n in (1, 2, 4))


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written per second, in the best of several passes of `copy_` over 128 MB."""
    source, target = torch.ones(2, 32 << 20)
    return 2.0 * int(source.nbytes) / _best_seconds(lambda: target.copy_(source), 12)


@functools.cache
def product_rate(dtype: torch.dtype, size: int = 2048) -> float:
    """Operations per second in torch's own product of square matrices."""
    a, b = (torch.randn(2, size, size) * 9).to(dtype)
    product = torch._int_mm if dtype == torch.int8 else torch.mm
    return 2 * size**3 / _best_seconds(lambda: product(a, b.T), 5)


def fastest_product(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for `dtype`, torch multiplies float32 faster."""
    return max((torch.float32, dtype), key=lambda kind: product_rate(kind, 384))


def describe_limits(threads: int | None) -> dict[str, Any]:
    """First gives torch, and so the operators, this many threads."""
    torch.set_num_threads(replace(runtime.settings(), fixed_threads=threads).threads)
    return {
        "processor": processor_name(),
        "instruction_set": runtime.settings().target.name,
        "threads": runtime.settings().threads,
        "copy_gigabytes_per_second": copy_bandwidth() / 1e9,
        "float32_gigaoperations_per_second": product_rate(torch.float32) / 1e9,
    }
