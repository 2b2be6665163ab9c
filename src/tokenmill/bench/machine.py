"""The limits of this machine."""

import time

import torch

from ..formats.memory import large_zeros
from ..kernels.cpu import runtime
from ..kernels.cpu.bandwidth import partial_sums


def read_bandwidth(threads: int) -> float:
    """Bytes per second from memory: the best of several passes over 1 GB, with one to four streams a thread."""
    data = large_zeros((256, 1 << 20), torch.int32).fill_(1)
    fastest = float("inf")
    with runtime.configured(fixed_threads=threads):
        for streams in (1, 2, 4) * 4:
            start = time.perf_counter()
            partial_sums(data, streams)
            fastest = min(fastest, time.perf_counter() - start)
    return data.nbytes / fastest
