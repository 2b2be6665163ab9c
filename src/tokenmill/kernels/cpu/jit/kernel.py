"""Declares and launches CPU kernels."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ....runtime.program import CLAIMED, HEADER, Code, Program
from ....runtime.recording import active_recording
from ....runtime.settings import settings
from ..simd import Ptr, atomic_add, primitive
from ..simd.markers import Routine
from ..simd.record import Layout, Slot
from . import team
from .arguments import flatten, layout_of
from .cache import entry_point

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])


class Kernel(Generic[Arguments]):
    """A function `body(arguments, task, scratch)`, compiled for each combination of dtypes and constants it meets.

    Tasks of one launch run in any order and on any thread; a launch starts when the one before it has ended. `scratch`
    is the running thread's own uninitialised memory, aligned to a cache line.
    """

    def __init__(self, body: Callable[[Arguments, int, Ptr], None]) -> None:
        self.body = Routine(body, inline=True)
        self._variants: dict[tuple[Any, ...], Code] = {}

    def launch(self, tasks: int, arguments: Arguments, scratch_bytes: int = 0) -> None:
        """Runs now, or joins the active recording. Nothing is checked: the caller has proved every access."""
        if tasks <= 0:
            return
        current = settings()
        slots: list[int] = []
        key: list[Any] = [current.target, type(arguments)]
        tensors: list[torch.Tensor] = []
        flatten(arguments, slots, key, tensors)
        code = self._variants.get(tuple(key))
        if code is None:
            layout = layout_of(arguments)
            entry = entry_point(self.body, layout, current.target)
            name = self.body.function.__name__
            code = Code(
                entry=entry,
                description=f"{name}({_summary(layout)})",
                pointer_slots=_pointer_slots(layout),
                run=team.run,
            )
            self._variants[tuple(key)] = code
        if recording := active_recording():
            recording.add_launch(code, tasks, slots, scratch_bytes, tensors)
        else:
            program = Program()
            program.add(code.entry, tasks, slots, scratch_bytes)
            team.run(program, min(current.threads, tasks))


def _pointer_slots(layout: Layout) -> list[int]:
    slots = []
    for _, field in layout.fields:
        if isinstance(field, Layout):
            slots += _pointer_slots(field)
        elif isinstance(field, Slot) and field.is_pointer:
            slots.append(field.index)
    return [layout.start + slot for slot in slots]


def _summary(layout: Layout) -> str:
    """Lists the constants on which this variant is specialised."""
    parts = []
    for name, field in layout.fields:
        if isinstance(field, Layout):
            parts.append(_summary(field))
        elif field and not isinstance(field, Slot):
            parts.append(name if field is True else f"{name}={field}")
    return ", ".join(dict.fromkeys(filter(None, parts)))


@primitive
def claim(arguments: Any) -> Any:
    """Returns 0, 1, 2 and so on across all tasks of this launch, from an atomic counter.

    This schedules dynamically the work whose amount only the kernel can know.
    """
    return atomic_add(arguments + (CLAIMED - HEADER), 1)
