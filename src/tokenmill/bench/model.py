"""`tokenmill bench model`: whole-model speed and quality, beside the peers."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from ..checkpoints import Checkpoint
from ..engine import LLM
from ..progress import stage
from .contenders import LlamaCpp, Tokenmill, Transformers, llama_cpp_file, precision_in_name
from .machine import copy_bandwidth, describe_device, read_bandwidth
from .workloads import WORKLOADS, Contender, Workload

_PERPLEXITY_TOKENS = 4096
_WARM_UP = Workload("warm-up", 1, 16, 4)


def reference_text() -> str:
    """The start of the language reference that ships with Python. It differs a little between Python's versions."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())[: 16 * _PERPLEXITY_TOKENS]


def _choose(names: Sequence[str], context: int) -> list[Workload]:
    for name in names:
        if name not in WORKLOADS:
            raise ValueError(f"workload must be one of {', '.join(WORKLOADS)}, not {name!r}")
        if WORKLOADS[name].prompt + WORKLOADS[name].steps >= context:
            raise ValueError(
                f"the workload {name} does not fit the context of {context}; choose others with --workload"
            )
    return [WORKLOADS[name] for name in dict.fromkeys(names)]


def _results(
    workload: Workload, contenders: list[Contender], runs: list[list[float]], cache_bytes: int, bandwidth: float
) -> list[dict[str, Any]]:
    """`runs` has a speed for each round and contender. Ours is the first."""
    results = []
    for contender, speeds in zip(contenders, zip(*runs, strict=True), strict=True):
        cached_tokens = workload.sequences * (workload.prompt + workload.steps // 2)
        step_bytes = contender.weight_bytes + cached_tokens * cache_bytes * (2 if contender.precision == "fp32" else 1)
        per_token = step_bytes / workload.sequences if workload.steps else None
        results.append(
            {
                "workload": workload.name,
                "engine": contender.name,
                "precision": contender.precision,
                "tokens_per_second": median(speeds),
                "runs": list(speeds),
                "tokenmill_ratio": median(run[0] / speed for run, speed in zip(runs, speeds, strict=True)),
                "bytes_per_token": per_token,
                "bandwidth_share": per_token and per_token * median(speeds) / bandwidth,
            }
        )
    return results


def measure(
    model: str,
    quant: str | None,
    threads: int | None,
    device: str,
    workloads: Sequence[str],
    rounds: int,
    transformers: bool | None,
    llama_cpp: Path | None,
    perplexity: bool,
) -> dict[str, Any]:
    """`transformers=None` includes that peer if it is installed and the model is no GGUF file.

    Caches are 16-bit, except for that peer's.
    """
    installed = importlib.util.find_spec("transformers") is not None
    if transformers and not installed:
        raise ValueError("--transformers needs the transformers package, which is not installed")
    gguf = Checkpoint(model, progress=True).gguf_file
    if transformers and gguf:
        raise ValueError("--transformers needs a safetensors checkpoint; a GGUF file is compared with --llama-cpp")
    if llama_cpp and device.startswith("cuda"):
        raise ValueError("--llama-cpp is compared only on the CPU")
    peer_file = llama_cpp_file(llama_cpp, model, quant, gguf) if llama_cpp else None
    llm = LLM(model, quant=quant, threads=threads, device=device, prefix_cache=False, progress=True)
    threads, where = llm._loaded.threads, llm._loaded.device
    chosen = _choose(workloads or list(WORKLOADS), llm.max_context)
    contenders: list[Contender] = [Tokenmill(llm, quant or (precision_in_name(gguf) if gguf else "unquantised"))]
    if llama_cpp and peer_file:
        streamed = llm._loaded.streamed_bytes / llm._loaded.weight_bytes
        contenders.append(LlamaCpp(llama_cpp, peer_file, threads, streamed))
    if installed and transformers is not False and not gguf:
        contenders.append(Transformers(model, threads, where))

    bandwidth, results = read_bandwidth(threads) if where.type == "cpu" else copy_bandwidth(where), []
    for contender in contenders:
        contender.speed(_WARM_UP)
    for workload in chosen:
        with stage(f"Timing {workload.name}", True):
            for contender in contenders * (where.type == "cuda"):  # new sizes compile kernels and capture graphs
                contender.speed(workload)
            runs = [[contender.speed(workload) for contender in contenders] for _ in range(rounds)]
        results += _results(workload, contenders, runs, llm._loaded.cache_bytes_per_token, bandwidth)
    report = {
        "model": model,
        **describe_device(where, threads),
        "rounds": rounds,
        "read_bytes_per_second": bandwidth,
        "results": results,
    }
    if perplexity:
        text = reference_text()
        tokens = llm._loaded.tokenizer.encode(text)[: min(_PERPLEXITY_TOKENS, llm.max_context)]
        with stage("Measuring perplexity", True):
            report["perplexity"] = {f"{c.name} {c.precision}": c.perplexity(text, tokens) for c in contenders}
    return report
