"""A recording of one call, which can be run again on other tensors of the same shapes and strides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ....runtime.memory import fresh, round_up
from ....runtime.program import HEADER, Code, Program
from ....runtime.recording import NotRecordable, Recording
from ....runtime.settings import settings
from ..simd import CACHE_LINE
from . import team

# A trace holds them all at once, and a call that needs more is too long to gain anything.
_MAX_INTERMEDIATE_BYTES = 8 << 20


def reach(x: torch.Tensor) -> int:
    """Returns the bytes from the start of a tensor's first element to the end of its last."""
    steps = zip(x.shape, x.stride(), strict=True)
    return (sum((extent - 1) * stride for extent, stride in steps) + 1) * x.element_size() if x.numel() else 0


class Trace(Recording):
    """Notes where every address of a program comes from: an input, an allocation, or a constant of the kernels."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = list(inputs)  # then the allocations
        self.inputs = len(inputs)
        self.checks: list[tuple[Callable[..., None], Sequence[Any]]] = []
        self.written: set[int] = set()  # indices of inputs
        self._traced = Program()
        self._tasks = 0
        self._addresses: list[tuple[int, torch.Tensor]] = []  # (word of the program, what it points to)

    def add_launch(
        self, code: Code, tasks: int, slots: list[int], scratch_bytes: int, tensors: list[torch.Tensor]
    ) -> None:
        first = len(self._traced.words) + HEADER
        self._addresses += [(first + slot, x) for slot, x in zip(code.pointer_slots, tensors, strict=True)]
        self._traced.add(code.entry, tasks, slots, scratch_bytes)
        self._tasks = max(self._tasks, tasks)

    def add_check(self, check: Callable[..., None], arguments: Sequence[Any]) -> None:
        self.checks.append((check, arguments))

    def add_writes(self, tensors: Sequence[torch.Tensor]) -> None:
        for index, given in enumerate(self.tensors[: self.inputs]):
            if any(0 <= x.data_ptr() - given.data_ptr() < reach(given) for x in tensors):
                self.written.add(index)

    def add_host_step(self, step: Callable[[], object]) -> None:
        raise NotRecordable("a trace holds only launches")

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        self.tensors.append(fresh(shape, dtype))
        return self.tensors[-1]

    def origin(self, x: torch.Tensor) -> tuple[int, int] | None:
        """Returns the index in `tensors` of the one in which `x` starts and the byte offset there, or None."""
        offsets = ((index, x.data_ptr() - base.data_ptr()) for index, base in enumerate(self.tensors))
        return next(((index, at) for index, at in offsets if 0 <= at < reach(self.tensors[index])), None)

    def runner(self, results: Sequence[int]) -> Callable[[list[int]], None]:
        """Returns a function that runs the program on the addresses of the inputs and then of these `results`.

        The other allocations are parts of one block. The function holds no input or allocation of the traced call.
        """
        given = [*range(self.inputs), *results]
        places = {index: (position, 0) for position, index in enumerate(given)}
        size = 0
        for index in sorted(set(range(len(self.tensors))) - set(given)):
            places[index] = len(given), size
            size += round_up(self.tensors[index].nbytes, CACHE_LINE)
        if size > _MAX_INTERMEDIATE_BYTES:
            raise NotRecordable("the call has large intermediate results")
        patches = []
        constants = []
        for word, x in self._addresses:
            if origin := self.origin(x):
                base, start = places[origin[0]]
                patches.append((word, base, start + origin[1]))
            elif x.numel():
                constants.append(x)
        threads = min(settings().threads, self._tasks)
        return _Runner(program=self._traced, patches=patches, size=size, threads=threads, constants=constants).run


class _Runner(NamedTuple):
    program: Program
    patches: list[tuple[int, int, int]]  # (word of the program, which address it takes, bytes to add)
    size: int  # of the block of intermediate results
    threads: int
    constants: list[torch.Tensor]  # kept alive

    def run(self, addresses: list[int]) -> None:
        if self.size:
            block = fresh((self.size,), torch.uint8)
            addresses.append(block.data_ptr())
        words = self.program.words[:]
        for word, base, offset in self.patches:
            words[word] = addresses[base] + offset
        if words:
            team.run(Program(words, self.program.scratch_bytes), self.threads)
