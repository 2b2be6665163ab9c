"""Runs a step from its recording once its shape recurs: on the CPU's thread team, or as a CUDA graph."""

import collections
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

import torch

from .. import runtime
from .devices import is_gpu, setting, trusted
from .graphs import GraphCapturer

Shape = TypeVar("Shape", bound=Hashable)
Result = TypeVar("Result")

_MAX_RECORDINGS = 64  # each recording holds its own intermediate buffers
_MAX_UNRECORDED = 32  # shapes. One that comes back later than that is too rare to repay its recording


class Recording(Protocol):
    kernels: collections.Counter[str]  # launches by description

    def replay(self) -> None: ...


def _record_launches(step: Callable[[], Result]) -> tuple[Recording, Result]:
    with runtime.record() as recording:
        return recording, step()


class Replayer(Generic[Shape, Result]):
    """An LRU cache of recorded steps or CUDA graphs, by the shape of the batch.

    `step(shape)` must call only operators, on buffers that stay put, and do the same for the same shape.

    A replay skips the operators' checks of indices, and on a GPU every step does, since they would wait for it. So the
    caller answers for what the buffers hold. A replay's result is overwritten by the next.
    """

    def __init__(self, device: torch.device) -> None:
        self._gpu = is_gpu(device)
        self._recorder = GraphCapturer(device) if self._gpu else _record_launches
        self._recordings: collections.OrderedDict[Shape, tuple[Recording, Result]] = collections.OrderedDict()
        self._unrecorded: collections.deque[Shape] = collections.deque(maxlen=_MAX_UNRECORDED)
        self.replayed = False  # whether the last run was nothing but a replay

    def forget(self) -> None:
        """Drops every recording. Any thread may call it."""
        self._recordings = collections.OrderedDict()

    def run_once(self, step: Callable[[Shape], Result], shape: Shape) -> Result:
        self.replayed = False
        with setting(trusted, self._gpu):
            return step(shape)

    def _record(self, step: Callable[[Shape], Result], shape: Shape) -> Recording:
        self._recordings[shape] = self._recorder(lambda: self.run_once(step, shape))
        if len(self._recordings) > _MAX_RECORDINGS:
            self._recordings.popitem(last=False)
        return self._recordings[shape][0]

    def prepare(self, step: Callable[[Shape], Result], shape: Shape) -> Recording:
        """Compiles the step's kernels and records it. On a GPU that takes a run, on whatever the buffers hold."""
        if self._gpu:
            self.run_once(step, shape)
        return self._record(step, shape)

    def run(self, step: Callable[[Shape], Result], shape: Shape, *, will_recur: bool = True) -> Result:
        """Runs the step, from its recording if it has one.

        Recording costs more than one run through Python, so unless the shape `will_recur` it waits for a second run.
        """
        self.replayed = shape in self._recordings
        if not self.replayed:
            if not (will_recur or shape in self._unrecorded):
                self._unrecorded.append(shape)
                return self.run_once(step, shape)
            if self._gpu:  # the run that a capture needs first is this step itself
                result = self.run_once(step, shape)
                self._record(step, shape)
                return result
            self._record(step, shape)
        self._recordings.move_to_end(shape)
        recording, result = self._recordings[shape]
        recording.replay()
        return result
