"""Times an operator beside its plain PyTorch forms."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch

from ... import ops
from ...runtime.devices import device_guard, is_gpu, wait_for
from ...runtime.graphs import GraphCapturer
from ..machine import copy_bandwidth, matmul_rate
from . import BENCHMARKS, gpu
from .problem import TINY, Benchmark, Problem

_LEAST_SECONDS = 0.02  # of one timing; a short call is repeated
_CALLS_IN_A_GRAPH = 8
_SETTLE_SECONDS = 0.005  # torch's threads spin on after a call, and would hold up the next contender's


def _values(result: Any) -> torch.Tensor:
    if isinstance(result, tuple | list):
        return torch.cat([_values(part) for part in result])
    if isinstance(result, ops.QuantizedRows):
        result = ops.QuantizedTensor(result.codes, result.scales)
    result = ops.dequantize(result) if isinstance(result, ops.QuantizedTensor) else result
    return torch.zeros(1) if result is None else result.flatten()[:: 1 + result.numel() // 999_983].float()


def _forms(problem: Problem) -> list[Callable[[], Any]]:
    return [problem.plain] if callable(problem.plain) else list(problem.plain)


def difference(problem: Problem) -> float:
    """Returns the relative error between the two forms. It must run first, since both may work in place."""
    ours = _values(problem.ours(None))
    plain = _values(_forms(problem)[0]())
    return float((ours - plain).norm() / plain.norm().clamp(min=1e-30))


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    time.sleep(_SETTLE_SECONDS)
    if repeats > 1:
        call()
    wait_for(device := torch.get_default_device())
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait_for(device)
    return (time.perf_counter() - start) / repeats


def _alternate(calls: Sequence[Callable[[], Any]], rounds: int) -> list[list[float]]:
    """Times the calls in turn, and returns the seconds of each call in each round."""
    repeats = [int(_LEAST_SECONDS / _seconds(call, 2)) + 1 for call in calls]
    runs = [[_seconds(call, count) for call, count in zip(calls, repeats, strict=True)] for _ in range(rounds)]
    return [list(times) for times in zip(*runs, strict=True)]


def _waits_for_gpu(call: Callable[[], Any]) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _alternate_graphs(ours: Sequence[Callable[[], Any]], plain: Sequence[Callable[[], Any]], rounds: int) -> Any:
    """Times CUDA graph replays, as Python is slower than the kernels. A plain form that synchronises runs eagerly."""

    def several(call: Callable[[], Any]) -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            call()

    batches: list[Callable[[], Any]] = []
    for call in (*ours, *plain):
        call()
        batch = partial(several, call)
        eager = call in plain and torch.cuda.is_available() and _waits_for_gpu(call)
        batches.append(batch if eager else GraphCapturer(torch.get_default_device())(batch)[0].replay)
    return [[seconds / _CALLS_IN_A_GRAPH for seconds in times] for times in _alternate(batches, rounds)]


def _ratio(theirs: list[float], ours: list[float]) -> float:
    return median(a / b for a, b in zip(theirs, ours, strict=True))


def _row(benchmark: Benchmark, shape: Sequence[int], dtype: torch.dtype, rounds: int, compiled: bool) -> dict[str, Any]:
    """Times one shape on torch's default device, and returns its row of the report."""
    torch.manual_seed(0)
    device = torch.get_default_device()
    tiny = shape == benchmark.shapes[TINY]
    problem = benchmark.build(dtype, *shape)
    apart = difference(problem)
    forms = _forms(problem)
    calls: list[Callable[[], Any]] = [partial(problem.ours, None), partial(problem.ours, problem.ours(None)), *forms]
    if compiled := compiled and benchmark.fusion and not tiny:
        torch.compiler.reset()
        calls.append(torch.compile(forms[0], dynamic=False))
    ours, reusing, *others = (
        _alternate_graphs(calls[:2], calls[2:], rounds) if is_gpu(device) else _alternate(calls, rounds)
    )
    plain = min(others[: len(forms)], key=median)
    seconds = median(reusing)
    bounds = {"memory": problem.moved / copy_bandwidth(device)}
    if problem.operations:
        kind = dtype if is_gpu(device) and problem.arithmetic == torch.float32 else problem.arithmetic  # tensor cores
        bounds[str(kind).removeprefix("torch.")] = problem.operations / matmul_rate(kind, device)
    limit = max(bounds, key=bounds.__getitem__)
    return {
        "name": benchmark.name,
        "shape": " ".join(f"{name}={n}" for name, n in zip(benchmark.dimensions.split(), shape, strict=True)),
        "tiny": tiny,
        "float_product": benchmark.float_product,
        "microseconds": 1e6 * median(ours),
        "microseconds_with_out": 1e6 * seconds,
        "gigabytes_per_second": problem.moved / seconds / 1e9,
        "gigaoperations_per_second": problem.operations / seconds / 1e9,
        "limit": limit,
        "share_of_limit": bounds[limit] / seconds,
        "eager_microseconds": 1e6 * median(plain),
        "eager_ratio": _ratio(plain, ours),
        "compiled_ratio": _ratio(others[-1], ours) if compiled else None,
        "difference": apart,
    }


def measure(
    name: str | None,
    dtype: torch.dtype,
    rounds: int,
    compiled: bool,
    device: torch.device,
    on_failure: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yields a row for each shape of the benchmark called `name`, or else of those whose names start with it.

    A shape that fails is described to `on_failure`, and the others go on.
    """
    shapes = gpu.SHAPES if is_gpu(device) else {known: benchmark.shapes for known, benchmark in BENCHMARKS.items()}
    chosen = [name] if name and name in shapes else [known for known in shapes if known.startswith(name or "")]
    if not chosen:
        raise ValueError(f"no benchmark's name starts with {name!r}; they are {', '.join(shapes)}")

    def rows(known: str, shape: Sequence[int]) -> list[dict[str, Any]]:
        try:
            # As a context, a device costs every torch call a few microseconds, so the CPU does without.
            with device_guard(device), device if is_gpu(device) else contextlib.nullcontext():
                return [_row(BENCHMARKS[known], shape, dtype, rounds, compiled)]
        except Exception as error:
            on_failure(f"{known} {list(shape)} failed: {type(error).__name__}: {error}")
            return []

    return (row for known in chosen for shape in shapes[known] for row in rows(known, shape))


def mean_ratio(rows: Sequence[dict[str, Any]]) -> float | None:
    """Returns the geometric mean of the speed-ups over eager PyTorch, without the plain float matmuls."""
    ratios = [row["eager_ratio"] for row in rows if not row["float_product"]]
    return geometric_mean(ratios) if ratios else None
