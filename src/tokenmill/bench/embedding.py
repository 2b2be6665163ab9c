"""`tokenmill bench embedding`: a lookup, its backward pass and an Adam step, beside PyTorch's sparse embedding."""

import importlib.util
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from ..embedding import Adam, HashEmbedding
from ..host import usable_cores
from ..progress import stage
from ..runtime.memory import CPU
from .machine import describe_device, resident_bytes

Step = Callable[[torch.Tensor], None]  # takes ids from 0 to the number of keys

_STEPS_IN_A_ROUND = 8
_SPREAD = 0x2545F4914F6CDD1D  # odd, so ids times this are different keys all over int64


def _ours(keys: int, gradient: torch.Tensor) -> tuple[Step, dict[str, Any]]:
    batch, dim = gradient.shape
    ids = torch.arange(len(gradient))
    HashEmbedding(dim, Adam())(ids).backward(gradient)  # compiles
    table = HashEmbedding(dim, Adam())
    before = resident_bytes()
    start = time.perf_counter()
    for first in range(0, keys, batch):
        table((ids[: keys - first] + first) * _SPREAD)
    growth = {"insertions_per_second": keys / (time.perf_counter() - start), "peak_memory_ratio": None}
    if before and (peak := resident_bytes(peak=True)):
        growth["peak_memory_ratio"] = (peak - before) / (keys * dim * 4 * 3)
    return lambda ids: table(ids * _SPREAD).backward(gradient), growth


def _held(keys: int, gradient: torch.Tensor) -> Step:
    """Returns the training step of `nn.Embedding`, with a hash table in its place that follows the torch optimiser."""
    table = HashEmbedding(gradient.shape[1])
    optimizer = torch.optim.SparseAdam(table.parameters())
    for ids in torch.arange(keys).split(len(gradient)):
        table(ids * _SPREAD)

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        table(ids * _SPREAD).backward(gradient)
        optimizer.step()

    return step


def _sparse_adam(keys: int, gradient: torch.Tensor) -> Step:
    table = torch.nn.Embedding(keys, gradient.shape[1], sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        table(ids).backward(gradient)
        optimizer.step()

    return step


def _fbgemm(keys: int, gradient: torch.Tensor) -> Step:
    """Returns FBGEMM's step. It has no Adam on the CPU, so this is Adagrad, with a third less to read and write."""
    ops: Any = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    spec = keys, gradient.shape[1], ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    table = ops.SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=ops.OptimType.EXACT_ADAGRAD, device=CPU)
    offsets = torch.arange(len(gradient) + 1)
    return lambda ids: table(ids, offsets).backward(gradient)


def measure(
    keys: int, dim: int, batch: int, exponent: float, threads: int | None, rounds: int, peers: bool
) -> dict[str, Any]:
    """Times each table on Zipf-distributed keys. Every table holds all `keys`."""
    torch.set_num_threads(threads := threads or usable_cores())
    torch.manual_seed(0)
    gradient = torch.randn(batch, dim)
    with stage("Filling the tables", True):
        ours, growth = _ours(keys, gradient)
        steps = {"tokenmill Adam": ours}
        if peers:
            steps["nn.Embedding + SparseAdam"] = _sparse_adam(keys, gradient)
            steps["tokenmill + SparseAdam"] = _held(keys, gradient)
        if peers and importlib.util.find_spec("fbgemm_gpu"):
            steps["FBGEMM Adagrad"] = _fbgemm(keys, gradient)
    shares = torch.arange(1, keys + 1, dtype=torch.float64).pow_(-exponent).cumsum_(0)
    by_popularity = torch.randperm(keys)
    runs: list[list[float]] = []
    for _ in range(rounds + 1):  # the first warms up
        draws = torch.rand(_STEPS_IN_A_ROUND, batch, dtype=torch.float64) * shares[-1]
        batches = by_popularity[torch.searchsorted(shares, draws)]
        runs.append([])
        for step in steps.values():
            time.sleep(0.01)  # the last contender's threads spin on for a while
            start = time.perf_counter()
            for ids in batches:
                step(ids)
            runs[-1].append((time.perf_counter() - start) / _STEPS_IN_A_ROUND)
    results = [
        {
            "table": name,
            "milliseconds": 1e3 * median(run[index] for run in runs[1:]),
            "tokenmill_ratio": median(run[index] / run[0] for run in runs[1:]),
        }
        for index, name in enumerate(steps)
    ]
    sizes = {"keys": keys, "dim": dim, "batch": batch, "distinct_keys": len(batches[0].unique()), "rounds": rounds}
    return describe_device(CPU, threads) | sizes | growth | {"results": results}
