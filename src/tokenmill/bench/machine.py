"""Measures this machine's roofline: its memory bandwidth, and its peak rates of arithmetic."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import runtime
from ..host import processor_name
from ..kernels.cpu.limits import count_byte_products, partial_sums
from ..runtime.devices import is_gpu, wait_for
from ..runtime.memory import CPU, large_zeros


def _best_seconds(call: Callable[[], object], passes: int, device: torch.device = CPU) -> float:
    fastest = float("inf")
    for _ in range(passes):
        start = time.perf_counter()
        call()
        wait_for(device)
        fastest = min(fastest, time.perf_counter() - start)
    return fastest


def read_bandwidth(threads: int) -> float:
    """Returns bytes per second from memory, the best of several passes over 1 GB with one to four streams a thread."""
    data = large_zeros((256, 1 << 20), torch.int32).fill_(1)
    with runtime.configured(fixed_threads=threads):
        return data.nbytes / min(_best_seconds(functools.partial(partial_sums, data, n), 4) for n in (1, 2, 4))


def int8_rate(threads: int) -> float:
    """Returns operations per second of the processor's int8 dot product, with all operands in its L1 cache."""
    multiply = functools.partial(count_byte_products, 1 << 19)
    with runtime.configured(fixed_threads=threads):
        return 2 * multiply() / _best_seconds(multiply, 8)


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Returns bytes read and written per second, at best in several passes of `copy_` over 128 MB, or 2 GB on a GPU."""
    source, target = torch.ones(2, 512 << 20 if device.type == "cuda" else 32 << 20, device=device)
    return 2.0 * int(source.nbytes) / _best_seconds(lambda: target.copy_(source), 12, device)


@functools.cache
def matmul_rate(dtype: torch.dtype, device: torch.device, size: int | None = None) -> float:
    """Returns operations per second of torch's own matmul of square matrices or, for int8 on a CPU, `int8_rate`."""
    if dtype == torch.int8 and device.type == "cpu":
        return int8_rate(runtime.settings().threads)
    size = size or (8192 if device.type == "cuda" else 2048)
    a, b = (torch.randn(2, size, size, device=device) * 9).to(dtype)
    product = torch._int_mm if dtype == torch.int8 else torch.mm
    return 2 * size**3 / _best_seconds(lambda: product(a, b.T), 5, device)


def fastest_matmul_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns `dtype`, or float32 if torch's default device is a CPU that multiplies that faster."""
    if is_gpu(torch.get_default_device()):
        return dtype
    return max((torch.float32, dtype), key=lambda kind: matmul_rate(kind, CPU, 384))


def resident_bytes(peak: bool = False) -> int | None:
    """Returns this process's resident memory, or its peak since `reset_peak`. It is None except on Linux."""
    field = "VmHWM" if peak else "VmRSS"
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.is_file() else []
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(field)), None)


def reset_peak() -> bool:
    """Resets the peak of this process's resident memory, and returns whether the system could."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def describe_device(device: torch.device, threads: int | None) -> dict[str, Any]:
    if device.type != "cuda":
        return {"processor": processor_name(), "instruction_set": runtime.settings().target.name, "threads": threads}
    found = torch.cuda.get_device_properties(device)
    return {"processor": found.name, "instruction_set": f"sm_{found.major}{found.minor}", "threads": None}


def describe_roofline(device: torch.device, threads: int | None) -> dict[str, Any]:
    """Gives torch, and so the operators, this many threads, and then measures the device's roofline."""
    torch.set_num_threads(replace(runtime.settings(), fixed_threads=threads).threads)
    return describe_device(device, runtime.settings().threads) | {
        "copy_gigabytes_per_second": copy_bandwidth(device) / 1e9,
        "float32_gigaoperations_per_second": matmul_rate(torch.float32, device) / 1e9,
    }
