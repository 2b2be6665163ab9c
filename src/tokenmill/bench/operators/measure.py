"""Timing one operator."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch

from ... import ops
from ..machine import copy_bandwidth, product_rate
from . import BENCHMARKS
from .problem import TINY, Benchmark, Problem

_LEAST_SECONDS = 0.02  # of one timing; a short call is repeated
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
    """Between the two forms' results, relative to their size. Must come first, since both may work in place."""
    ours, plain = _values(problem.ours(None)), _values(_forms(problem)[0]())
    return float((ours - plain).norm() / plain.norm().clamp(min=1e-30))


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    time.sleep(_SETTLE_SECONDS)
    if repeats > 1:
        call()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _alternate(calls: Sequence[Callable[[], Any]], rounds: int) -> list[list[float]]:
    """Seconds for each call and round."""
    repeats = [int(_LEAST_SECONDS / _seconds(call, 2)) + 1 for call in calls]
    runs = [[_seconds(call, count) for call, count in zip(calls, repeats, strict=True)] for _ in range(rounds)]
    return [list(times) for times in zip(*runs, strict=True)]


def _ratio(theirs: list[float], ours: list[float]) -> float:
    return median(a / b for a, b in zip(theirs, ours, strict=True))


def _row(benchmark: Benchmark, index: int, dtype: torch.dtype, rounds: int, compiled: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    shape = benchmark.shapes[index]
    problem = benchmark.build(dtype, *shape)
    apart, forms = difference(problem), _forms(problem)
    calls: list[Callable[[], Any]] = [partial(problem.ours, None), partial(problem.ours, problem.ours(None)), *forms]
    if compiled := compiled and benchmark.fusion and index != TINY:
        torch.compiler.reset()
        calls.append(torch.compile(forms[0], dynamic=False))
    ours, reusing, *others = _alternate(calls, rounds)
    plain, seconds = min(others[: len(forms)], key=median), median(reusing)
    bounds = {"memory": problem.moved / copy_bandwidth()}
    if problem.operations:
        bounds[str(problem.arithmetic).removeprefix("torch.")] = problem.operations / product_rate(problem.arithmetic)
    limit = max(bounds, key=bounds.__getitem__)
    return {
        "name": benchmark.name,
        "shape": " ".join(f"{name}={n}" for name, n in zip(benchmark.dimensions.split(), shape, strict=True)),
        "tiny": index == TINY,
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


def measure(name: str | None, dtype: torch.dtype, rounds: int, compiled: bool) -> Iterator[dict[str, Any]]:
    """A row for each shape of the benchmarks whose name starts with `name`, or of the one that has it exactly."""
    chosen = (
        [BENCHMARKS[name]] if name in BENCHMARKS else [b for n, b in BENCHMARKS.items() if n.startswith(name or "")]
    )
    if not chosen:
        raise ValueError(f"no benchmark's name starts with {name!r}; they are {', '.join(BENCHMARKS)}")
    return (_row(benchmark, i, dtype, rounds, compiled) for benchmark in chosen for i in range(len(benchmark.shapes)))


def mean_ratio(rows: Sequence[dict[str, Any]]) -> float | None:
    """Over all but the plain float products."""
    ratios = [row["eager_ratio"] for row in rows if not row["float_product"]]
    return geometric_mean(ratios) if ratios else None
