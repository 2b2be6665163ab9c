"""`tokenmill bench replicas`: what data-parallel ranks, a rank for prompts and `cache_dir` gain over one process."""

import contextlib
import itertools
import random
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median, quantiles
from typing import Any

from ..decoding import SamplingParams
from ..engine import LLM
from ..engine.config import EngineConfig
from ..engine.setup import start
from .machine import describe_device

_REQUESTS = 32  # of the next two lengths, all at once
_PROMPT, _OUTPUT = 64, 64
_STREAMS = 4
_LONG_PROMPT = 4096
_QUIET_STEPS = 300

Draw = Callable[[int], list[int]]  # returns a new prompt of so many tokens


def _params(tokens: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)


def _seconds(llm: LLM, prompts: list[list[int]], tokens: int) -> float:
    began = time.perf_counter()
    llm.generate(prompts, _params(tokens))
    return time.perf_counter() - began


def _gaps(llm: LLM, draw: Draw, is_over: Callable[[int], bool], beside: Callable[[], None]) -> list[float]:
    """Returns the times between the tokens of a stream, while it runs with others and `beside` them."""
    times: list[float] = []
    with contextlib.closing(llm.stream([draw(_PROMPT) for _ in range(_STREAMS)], _params(None))) as chunks:
        for chunk in chunks:
            if chunk.prompt_index == _STREAMS - 1:
                times.append(time.perf_counter())
                if len(times) == 1:
                    beside()
                if is_over(len(times)):
                    break
    return [after - before for before, after in itertools.pairwise(times)]


def _disturbance(llm: LLM, draw: Draw) -> dict[str, float]:
    """Times streams beside a long prompt, and then alone for as many tokens, so that their contexts are alike."""
    long = threading.Thread(target=llm.generate, args=(draw(_LONG_PROMPT), _params(1)))
    beside = _gaps(llm, draw, lambda count: count > _QUIET_STEPS and not long.is_alive(), long.start)
    alone = _gaps(llm, draw, lambda count: count > len(beside), lambda: None)
    disturbed, quiet = (quantiles(gaps, n=100, method="inclusive")[-1] for gaps in (beside, alone))
    return {"p99_alone": quiet, "p99_beside": disturbed, "p99_ratio": disturbed / quiet, "longest": max(beside)}


def measure(model: str, config: EngineConfig, rounds: int) -> dict[str, Any]:
    """Every rank has the threads of the one process. Prompts are random, so that only those from disk are cached."""

    def started(**changes: Any) -> LLM:
        llm = LLM(start(model, replace(config, speculate=None, **changes), progress=True))
        _seconds(llm, [[token] * 8 for token in range(_STREAMS)], 4)
        return llm

    generator = random.Random(0)
    runs: list[dict[str, float]] = [{} for _ in range(rounds)]
    with started() as one, started(data_parallel=2) as two:
        machine = describe_device(one._loaded.device, one._loaded.threads)
        vocabulary = range(one._loaded.vocab_size)

        def draw(length: int) -> list[int]:
            return generator.choices(vocabulary, k=length)

        for run in runs:
            single, double = (_seconds(llm, [draw(_PROMPT) for _ in range(_REQUESTS)], _OUTPUT) for llm in (one, two))
            run |= {"tokens_per_second": _REQUESTS * _OUTPUT / single, "two_ranks_ratio": single / double}
    with started(data_parallel=2, prefill_ranks=1) as split:
        for run in runs:
            run |= _disturbance(split, draw)
    for run in runs:
        with tempfile.TemporaryDirectory() as folder:
            prompts = [draw(_LONG_PROMPT + 1)]
            for key in ("computed_seconds", "from_disk_seconds"):
                with started(cache_dir=folder) as llm:
                    run[key] = _seconds(llm, prompts, 1)
            run["disk_ratio"] = run["computed_seconds"] / run["from_disk_seconds"]
    return {"model": model, **machine, "rounds": rounds, **{key: median(run[key] for run in runs) for key in runs[0]}}
