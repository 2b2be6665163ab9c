"""Runs a step from its recording once its shape recurs."""

import collections
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from .cpu import runtime

Shape = TypeVar("Shape", bound=Hashable)
Result = TypeVar("Result")

_KEPT = 64  # each recording holds its own intermediate buffers
_REMEMBERED = 32  # shapes. One that comes back later than that is too rare to repay its recording


class Replayer(Generic[Shape, Result]):
    """`step(shape)` must call only operators, on buffers that stay put, and do the same for the same shape.

    A replay skips the operators' checks of indices, so the caller answers for what the buffers hold. Its result is
    overwritten by the next replay.
    """

    def __init__(self) -> None:
        self._recordings: collections.OrderedDict[Shape, tuple[runtime.Recording, Result]] = collections.OrderedDict()
        self._unrecorded: collections.deque[Shape] = collections.deque(maxlen=_REMEMBERED)
        self.replayed = False  # whether the last run was nothing but a replay

    def record(self, step: Callable[[Shape], Result], shape: Shape) -> runtime.Recording:
        """Compiles the step's kernels and runs none of them."""
        with runtime.record() as recording:
            result = step(shape)
        self._recordings[shape] = recording, result
        if len(self._recordings) > _KEPT:
            self._recordings.popitem(last=False)
        return recording

    def run(self, step: Callable[[Shape], Result], shape: Shape, *, will_recur: bool = True) -> Result:
        """Recording costs more than one run through Python does, so if in doubt it waits for the second."""
        self.replayed = shape in self._recordings
        if not self.replayed:
            if not (will_recur or shape in self._unrecorded):
                self._unrecorded.append(shape)
                return step(shape)
            self.record(step, shape)
        self._recordings.move_to_end(shape)
        recording, result = self._recordings[shape]
        recording.replay()
        return result
