"""The part of running a model that every rank does: it owns the caches and a step's buffers, and computes."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import ops
from ..cache import PAGE_SIZE, ForwardBatch, Memory, PagedState, Precision, RecentPages, StateSlots
from ..models import Model, MTPHead
from ..runtime.buffers import StaticBuffer
from ..runtime.memory import large_zeros
from ..runtime.replay import Replayer
from .ranks import Ranks

_FEW_TOKENS = 64  # steps up to this size recur even if they are not all decoding
_BY_TOKEN = ("tokens", "positions", "slots", "recent_slots")
_STEP, _LOGITS = range(2)


class RunnerLimits(NamedTuple):
    """What a worker is sized for, and where it runs."""

    pages: int
    context: int
    step_tokens: int
    sequences: int
    sampled: int  # rows of logits
    device: torch.device
    ranks: Ranks | None = None


class Shape(NamedTuple):
    tokens: int
    sequences: int
    sampled: int  # the first outputs, which also go through the head
    outputs: int

    def length_of(self, field: str) -> int:
        """In a plan."""
        if field == "output_rows":
            return self.outputs
        return self.tokens if field in _BY_TOKEN else self.sequences + (field == "query_starts")


class Worker:
    """Its buffers never move, so one recording serves every step of its shape.

    On rank 0, `execute` and `project` first order the other ranks' workers to do the same.
    """

    def __init__(self, model: Model, precision: Precision, room: RunnerLimits, state_slots: int) -> None:
        self.model = model
        self.room = room
        self._recent: RecentPages[Any] = RecentPages(precision.recent, room.step_tokens, room.sequences)
        self._caches: list[Memory] = [
            state.allocate(room.pages, precision, self._recent.pool.capacity, room.device)
            if isinstance(state, PagedState)
            else state.allocate(state_slots, room.device)
            for state in model.states()
        ]
        self._recurrent = [part for cache in self._caches if isinstance(cache, StateSlots) for part in cache]
        widths = {"page_table": (-(-room.context // PAGE_SIZE),), "recent_table": (self._recent.most_each,)}
        most = Shape(room.step_tokens, room.sequences, room.sampled, room.sampled + room.step_tokens)
        self._mailboxes = {
            name: StaticBuffer((most.length_of(name), *widths.get(name, ())), torch.int32, room.device)
            for name in ForwardBatch._fields
        }
        self._host: Any = ForwardBatch(*(box.array for box in self._mailboxes.values()))  # type: ignore[arg-type]
        self.logits = large_zeros((room.sampled, model.vocab_size), torch.float32, room.device)
        self.replayer: Replayer[Shape, torch.Tensor] = Replayer(room.device)
        self._records = model.recordable and (room.ranks is None or room.ranks.can_record)
        self._number = room.ranks.enrol(self.obey) if room.ranks else 0

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready, before any page is in use. Returns the launches of a step that decodes one token."""
        if self._records:
            return self.replayer.prepare(self.step, Shape(1, 1, 1, 1)).kernels
        return collections.Counter()

    def step(self, shape: Shape) -> torch.Tensor:
        plan = ForwardBatch(*(box.tensor[: shape.length_of(name)] for name, box in self._mailboxes.items()))
        hidden = self.model.hidden(plan, self._caches)
        self.model.logits(hidden[: shape.sampled], self.logits[: shape.sampled])
        return hidden[shape.sampled :]

    @contextlib.contextmanager
    def _together(self, *order: int) -> Iterator[Ranks | None]:
        ranks = self.room.ranks
        with ranks.carrying_out(self._number, *order) if ranks else contextlib.nullcontext():
            yield ranks

    def execute(self, shape: Shape, longest: int, copies: np.ndarray) -> torch.Tensor:
        """Runs the plan that rank 0 has written, after the `copies` [any, 2] between slots of recurrent state."""
        extents = {name: (shape.length_of(name),) for name in self._mailboxes}
        extents["page_table"] += (-(-longest // PAGE_SIZE),)  # type: ignore[assignment]
        with self._together(_STEP, *shape, longest, len(copies)) as ranks:
            if ranks:
                ranks.share([copies, *(self._mailboxes[name].corner(*sizes) for name, sizes in extents.items())])
                if isinstance(self.model, MTPHead):
                    ranks.communicator.broadcast(self.model.inputs[: shape.tokens])
            for name, sizes in extents.items():
                self._mailboxes[name].send(*sizes)
            for source, target in copies.tolist():
                ops.copy_pages(self._recurrent, torch.tensor([source]), torch.tensor([target]))
            self.model.prepare(longest)
            if not self._records or shape.tokens > max(shape.sampled, _FEW_TOKENS):
                return self.replayer.run_once(self.step, shape)
            return self.replayer.run(self.step, shape, will_recur=shape.tokens == shape.sampled)

    def project(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """The logits of rank 0's `hidden` states, in its `out`."""
        with self._together(_LOGITS, *hidden.shape) as ranks:
            if ranks:
                ranks.communicator.broadcast(hidden := hidden.contiguous())
            return self.model.logits(hidden, out)

    def obey(self, order: Sequence[int]) -> None:
        if order[0] == _STEP:
            *shape, longest, copies = order[1:7]
            self.execute(Shape(*shape), longest, np.empty((copies, 2), np.int32))
        else:
            hidden = self.logits.new_empty(order[1], order[2])
            self.project(hidden, self.logits.new_empty(order[1], self.model.vocab_size))
