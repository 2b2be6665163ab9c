"""`tokenmill bench model`: whole-model speed and quality, beside the peers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ..checkpoints import Checkpoint
from ..engine.config import EngineConfig
from ..engine.setup import start
from ..progress import stage
from .contenders import CTranslate2, Tokenmill, Transformers
from .llama_cpp import LlamaCpp, llama_cpp_file, precision_in_name
from .machine import copy_bandwidth, describe_device, int8_rate, read_bandwidth, reset_peak, resident_bytes
from .workloads import WORKLOADS, Contender, Workload, workload_named

_PERPLEXITY_TOKENS = 4096
_WARM_UP = Workload(name="warm-up", sequences=1, prompt=16, steps=4)


def reference_text() -> str:
    """Returns the start of the language reference that ships with Python. It differs a little between versions."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())[: 16 * _PERPLEXITY_TOKENS]


class Peers(NamedTuple):
    """The other engines to compare with."""

    transformers: bool | None = None  # None includes it if it is installed and the model is float safetensors
    ctranslate2: bool = False
    llama_cpp: Path | None = None  # its folder


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _check_peers(peers: Peers, checkpoint: Checkpoint, device: str) -> None:
    for package, wanted in (("transformers", peers.transformers), ("ctranslate2", peers.ctranslate2)):
        if wanted and not (_is_installed(package) and _is_installed("transformers")):
            raise ValueError(f"--{package} needs the packages of tokenmill's extra [bench]")
        if wanted and checkpoint.quantization:
            raise ValueError(f"--{package} needs a checkpoint of floats, but {checkpoint.name} is quantised")
        if wanted and checkpoint.gguf_file:
            raise ValueError(f"--{package} needs a safetensors checkpoint; a GGUF file is compared with --llama-cpp")
    if (peers.llama_cpp or peers.ctranslate2) and device.startswith("cuda"):
        raise ValueError("--llama-cpp and --ctranslate2 are compared only on the CPU")


def _check_fit(workloads: Sequence[Workload], context: int) -> None:
    for name, _, prompt, steps in workloads:
        if prompt + steps >= context:
            raise ValueError(
                f"the workload {name} does not fit the context of {context}; choose others with --workload"
            )


def _results(
    workload: Workload, contenders: list[Contender], runs: list[list[float]], cache_bytes: int, bandwidth: float
) -> list[dict[str, Any]]:
    """Returns a row for each contender. `runs` has a speed for each round and contender, of which ours is the first."""
    results = []
    for contender, speeds in zip(contenders, zip(*runs, strict=True), strict=True):
        cached_tokens = workload.sequences * (workload.prompt + workload.steps // 2)
        in_float32 = isinstance(contender, CTranslate2) or contender.precision == "fp32"
        step_bytes = contender.weight_bytes + cached_tokens * cache_bytes * (2 if in_float32 else 1)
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
    config: EngineConfig,
    workloads: Sequence[str],
    rounds: int,
    peers: Peers,
    perplexity: bool,
) -> dict[str, Any]:
    """Times each workload on each engine in turn, and returns the report.

    Our cache and llama.cpp's are 16-bit. The peak of memory is reported if no peer shares the process.
    """
    chosen = [workload_named(name) for name in dict.fromkeys(workloads or WORKLOADS)]
    checkpoint = Checkpoint(model, progress=True)
    gguf = checkpoint.gguf_file
    _check_peers(peers, checkpoint, config.device)
    peer_file = llama_cpp_file(peers.llama_cpp, model, config.quant, gguf) if peers.llama_cpp else None
    loaded = start(model, replace(config, prefix_cache=False, speculate=None), progress=True)
    threads = loaded.threads
    device = loaded.device
    _check_fit(chosen, loaded.context)
    contenders: list[Contender] = [
        Tokenmill(loaded, config.quant or (precision_in_name(gguf) if gguf else "unquantised"))
    ]
    if peers.llama_cpp and peer_file:
        streamed = loaded.streamed_bytes / loaded.weight_bytes
        contenders.append(LlamaCpp(peers.llama_cpp, peer_file, threads, streamed))
    if peers.transformers is not False and _is_installed("transformers") and not (gguf or checkpoint.quantization):
        contenders.append(Transformers(checkpoint.local_name, threads, device))
    if peers.ctranslate2:
        contenders.append(CTranslate2(checkpoint.local_name, threads))
    alone = all(isinstance(peer, LlamaCpp) for peer in contenders[1:])

    on_cpu = device.type == "cpu"
    results = []
    peaks = {}
    bandwidth = read_bandwidth(threads) if on_cpu else copy_bandwidth(device)
    for contender in contenders:
        contender.speed(_WARM_UP)
    for workload in chosen:
        watched = on_cpu and alone and reset_peak()
        with stage(f"Timing {workload.name}", True):
            for contender in contenders * (not on_cpu):  # new sizes compile kernels and capture graphs
                contender.speed(workload)
            runs = [[contender.speed(workload) for contender in contenders] for _ in range(rounds)]
        results += _results(workload, contenders, runs, loaded.cache_bytes_per_token, bandwidth)
        if watched:
            peaks[workload.name] = resident_bytes(peak=True)
    report = {
        "model": model,
        **describe_device(device, threads),
        "rounds": rounds,
        "read_bytes_per_second": bandwidth,
        "int8_operations_per_second": int8_rate(threads) if on_cpu else None,
        "results": results,
        "peak_resident_bytes": peaks,
    }
    if perplexity:
        text = reference_text()
        tokens = loaded.tokenizer.encode(text)[: min(_PERPLEXITY_TOKENS, loaded.context)]
        with stage("Measuring perplexity", True):
            report["perplexity"] = {f"{c.name} {c.precision}": c.perplexity(text, tokens) for c in contenders}
    return report
