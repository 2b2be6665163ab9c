"""Records a step as a CUDA graph."""

import collections
import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

import torch

from .devices import device_guard, setting

Result = TypeVar("Result")

_launches: ContextVar[collections.Counter[str] | None] = ContextVar("launches", default=None)
# torch allows one capture at a time in a process. Its streams come from a small pool, so capturers may share one.
_capturing = threading.Lock()


def count_launch(kernel: str) -> None:
    if (launches := _launches.get()) is not None:
        launches[kernel] += 1


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Holds off the garbage collector, since freeing another graph in the middle of a capture would spoil it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Graph:
    def __init__(self) -> None:
        self.kernels: collections.Counter[str] = collections.Counter()  # launches of ours, by name
        self.graph = torch.cuda.CUDAGraph()

    def replay(self) -> None:
        self.graph.replay()


class GraphCapturer:
    """Captures CUDA graphs into one memory pool, so only the last replay's results are valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, step: Callable[[], Result]) -> tuple[Graph, Result]:
        """Captures `step` without running it. It must have run before, since a capture cannot set up kernels."""
        graph = Graph()
        with (
            _capturing,
            device_guard(self._device),
            _no_collection(),
            setting(_launches, graph.kernels),
            # Other threads, such as the server's, stay free to call CUDA.
            torch.cuda.graph(graph.graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            return graph, step()
