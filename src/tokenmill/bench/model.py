"""`tokenmill bench model`: whole-model speed and quality, beside the peers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ..checkpoints import Checkpoint
from ..engine.config import EngineConfig
from ..engine.setup import Loaded, start
from ..progress import stage
from .contenders import CTranslate2, Tokenmill, Transformers
from .llama_cpp import LlamaCpp, Switches, llama_cpp_file, precision_in_name, program_in
from .machine import copy_bandwidth, describe_device, int8_rate, read_bandwidth, reset_peak, resident_bytes
from .workloads import USUAL_WORKLOADS, Contender, Workload, workload_named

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
    llama_cpp: Sequence[Path] = ()  # the folders of llama.cpp and its forks. The first holds the converted files
    switches: Switches = Switches()


class _Limits(NamedTuple):
    """The machine's roofline, per second."""

    bytes: float
    int8_operations: float | None  # None on a GPU


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _check_peers(peers: Peers, checkpoint: Checkpoint, config: EngineConfig) -> None:
    if not peers.llama_cpp and peers.switches != Switches():
        raise ValueError("--flash-attention and --repack are settings of the peers that --llama-cpp names")
    if (peers.transformers or peers.ctranslate2 or peers.llama_cpp) and config.kv_cache != "auto":
        raise ValueError("--kv-cache is timed without peers, since they keep their own type of cache")
    for package, wanted in (("transformers", peers.transformers), ("ctranslate2", peers.ctranslate2)):
        if wanted and not (_is_installed(package) and _is_installed("transformers")):
            raise ValueError(f"--{package} needs the packages of tokenmill's extra [bench]")
        if wanted and checkpoint.quantization:
            raise ValueError(f"--{package} needs a checkpoint of floats, but {checkpoint.name} is quantised")
        if wanted and checkpoint.gguf_file:
            raise ValueError(f"--{package} needs a safetensors checkpoint; a GGUF file is compared with --llama-cpp")
    if (peers.llama_cpp or peers.ctranslate2) and config.device.startswith("cuda"):
        raise ValueError("--llama-cpp and --ctranslate2 are compared only on the CPU")
    for folder in peers.llama_cpp:
        program_in(folder, "llama-bench")


def _check_fit(workloads: Sequence[Workload], context: int) -> None:
    for workload in workloads:
        if workload.prompt + workload.steps >= context:
            raise ValueError(
                f"the workload {workload.name} does not fit the context of {context}; choose others with --workload"
            )


def _results(
    workload: Workload, contenders: list[Contender], runs: list[list[float]], loaded: Loaded, limits: _Limits
) -> list[dict[str, Any]]:
    """Returns a row for each contender. `runs` has a speed for each round and contender, of which ours is the first."""
    results = []
    for contender, speeds in zip(contenders, zip(*runs, strict=True), strict=True):
        in_float32 = isinstance(contender, CTranslate2) or contender.precision == "fp32"
        cache_bytes = loaded.cache_bytes_per_token * (2 if in_float32 else 1)
        step_bytes = contender.weight_bytes + workload.cached_tokens * cache_bytes
        per_token = step_bytes / workload.sequences if workload.steps else None
        operations = 0 if workload.steps else 2 * loaded.int8_products * median(speeds)
        results.append(
            {
                "workload": workload.name,
                "engine": contender.name,
                "precision": contender.precision,
                "tokens_per_second": median(speeds),
                "runs": list(speeds),
                "tokenmill_ratio": median(run[0] / speed for run, speed in zip(runs, speeds, strict=True)),
                "bytes_per_token": per_token,
                "bandwidth_share": per_token and per_token * median(speeds) / limits.bytes,
                "int8_share": operations / limits.int8_operations if operations and limits.int8_operations else None,
            }
        )
    if peers := [index for index, contender in enumerate(contenders) if not isinstance(contender, Tokenmill)]:
        results[0]["best_peer_ratio"] = median(run[0] / max(run[index] for index in peers) for run in runs)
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
    chosen = [workload_named(name) for name in dict.fromkeys(workloads or USUAL_WORKLOADS)]
    checkpoint = Checkpoint(model, progress=True)
    gguf = checkpoint.gguf_file
    _check_peers(peers, checkpoint, config)
    peer_file = llama_cpp_file(peers.llama_cpp[0], model, config.quant, gguf) if peers.llama_cpp else None
    shares = any(workload.shared for workload in chosen)  # otherwise old prompts would only add to the peak of memory
    config = replace(config, prefix_cache=shares, speculate=None)
    loaded = start(model, replace(config, lora=None), progress=True)
    loaded.card.check_task("generate")
    threads = loaded.threads
    device = loaded.device
    _check_fit(chosen, loaded.context)
    contenders: list[Contender] = [
        Tokenmill(loaded, config.quant or (precision_in_name(gguf) if gguf else "unquantised"))
    ]
    if config.lora:
        adapted = start(model, config, progress=True)
        contenders += [Tokenmill(adapted, f"{contenders[0].precision} + {name}", name) for name in config.lora]
    if peer_file:
        streamed = loaded.streamed_bytes / loaded.weight_bytes
        contenders += [LlamaCpp(folder, peer_file, threads, streamed, peers.switches) for folder in peers.llama_cpp]
    comparable = not (gguf or checkpoint.quantization) and config.kv_cache == "auto"
    if peers.transformers is not False and _is_installed("transformers") and comparable:
        contenders.append(Transformers(checkpoint.local_name, threads, device))
    if peers.ctranslate2:
        contenders.append(CTranslate2(checkpoint.local_name, threads))
    alone = all(isinstance(peer, LlamaCpp) for peer in contenders[1:])

    on_cpu = device.type == "cpu"
    results = []
    peaks = {}
    limits = _Limits(
        bytes=read_bandwidth(threads) if on_cpu else copy_bandwidth(device),
        int8_operations=int8_rate(threads) if on_cpu else None,
    )
    for contender in contenders:
        contender.speed(_WARM_UP)
    for workload in chosen:
        watched = on_cpu and alone and reset_peak()
        with stage(f"Timing {workload.name}", True):
            for contender in contenders * (not on_cpu):  # new sizes compile kernels and capture graphs
                contender.speed(workload)
            runs = [[contender.speed(workload) for contender in contenders] for _ in range(rounds)]
        results += _results(workload, contenders, runs, loaded, limits)
        if watched:
            peaks[workload.name] = resident_bytes(peak=True)
    report = {
        "model": model,
        **describe_device(device, threads),
        "rounds": rounds,
        "read_bytes_per_second": limits.bytes,
        "int8_operations_per_second": limits.int8_operations,
        "results": results,
        "peak_resident_bytes": peaks,
    }
    if perplexity:
        text = reference_text()
        tokens = loaded.tokenizer.encode(text)[: min(_PERPLEXITY_TOKENS, loaded.context)]
        with stage("Measuring perplexity", True):
            report["perplexity"] = {f"{c.name} {c.precision}": c.perplexity(text, tokens) for c in contenders}
    return report
