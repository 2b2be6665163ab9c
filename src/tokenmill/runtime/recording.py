"""Records a step once and replays it without Python, as CUDA graphs do on a GPU.

While recording, launches are noted and not run. A replay runs them on the same addresses, so whatever changes from step
to step must be read from buffers.
"""

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .devices import setting
from .memory import fresh
from .program import Code, Program
from .settings import settings


class Recording:
    """Programs for the thread team, with declared host steps between them."""

    def __init__(self) -> None:
        self.kernels: collections.Counter[str] = collections.Counter()  # launches by description
        self._threads = settings().threads
        self._steps: list[Callable[[], object]] = []
        self._program: Program | None = None  # of the launches since the last host step
        self._held: list[Any] = []  # all memory that the steps touch
        self._pool: set[int] = set()  # addresses of the blocks that `allocate` made
        self._free: dict[int, list[torch.Tensor]] = collections.defaultdict(list)

    def replay(self) -> None:
        for step in self._steps:
            step()

    def add_launch(
        self, code: Code, tasks: int, slots: list[int], scratch_bytes: int, tensors: list[torch.Tensor]
    ) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self._held += [storage for storage in storages if storage.data_ptr() not in self._pool]
        if self._program is None:
            self._program = Program()
            self._steps.append(functools.partial(code.run, self._program, self._threads))
        self._program.add(code.entry, tasks, slots, scratch_bytes)
        self.kernels[code.description] += 1

    def add_check(self, check: Callable[..., None], arguments: Sequence[Any]) -> None:
        """Notes a check of the tensors' contents. A recording leaves those to whoever replays it."""

    def add_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        """Notes what an operator writes. A recording's buffers are its owner's, so autograd never sees them."""

    def add_host_step(self, step: Callable[[], object]) -> None:
        self._steps.append(step)
        self._program = None

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Reuses the memory of tensors that the recorded code has dropped, so all layers share a few warm buffers.

        That is safe because launches run strictly in order.
        """
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype)
        if self._free[size]:
            block = self._free[size].pop()
        else:
            block = torch.empty(size, dtype=torch.uint8)
            self._held.append(block)
            self._pool.add(block.data_ptr())
        lease = np.from_dlpack(block)  # dies with the last view of the tensor below
        weakref.finalize(lease, self._free[size].append, block).atexit = False
        return torch.frombuffer(lease, dtype=dtype).view(shape)


class NotRecordable(RuntimeError):
    pass


class _OnlyViews(TorchDispatchMode):
    """Stops any torch call that computes: it would run once, now, and be missing from every replay."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it means importing it, which takes over a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func is torch.ops.aten.empty.memory_format):
            raise NotRecordable(f"{func} was called while recording; use an operator, or declare it with host_step")
        return func(*args, **(kwargs or {}))


_active: ContextVar[Recording | None] = ContextVar("recording", default=None)
active_recording = _active.get


def is_recording() -> bool:
    return _active.get() is not None


@contextlib.contextmanager
def record(into: Recording | None = None) -> Iterator[Recording]:
    if is_recording():
        raise RuntimeError("recordings do not nest")
    recording = into or Recording()
    with setting(_active, recording), _OnlyViews():  # type: ignore[no-untyped-call]
        yield recording


def host_step(step: Callable[[], object]) -> None:
    """Runs `step` now or, while recording, at this point of each replay. It must write into existing tensors."""
    if recording := _active.get():
        recording.add_host_step(step)
    else:
        step()


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns `torch.empty` on the CPU, from the recording's pool if there is one."""
    recording = _active.get()
    return recording.allocate(shape, dtype) if recording else fresh(shape, dtype)
