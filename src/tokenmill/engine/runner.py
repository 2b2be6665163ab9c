"""Turns the tokens of a step into a plan, and runs the model on it."""

import collections
import time
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import PAGE_SIZE, Memory, PagedState, Precision, RecentPages, SlotPool, StateSlots
from ..decoding import Score, best_tokens
from ..formats import BatchPlan
from ..formats.memory import large_zeros
from ..kernels.backends import wait_for
from ..kernels.replay import Mailbox, Replayer
from ..models import Model
from . import scheduler
from .cost import StepCost

_SCORED_AT_ONCE = 64  # rows of logits; a whole prompt's could take gigabytes
_FEW_TOKENS = 64  # steps up to this size recur even if they are not all decoding
_BY_TOKEN = ("tokens", "positions", "slots", "recent_slots")


class Feed(NamedTuple):
    """Tokens that go into a sequence's cache from position `start` on."""

    sequence: scheduler.Sequence
    start: int
    tokens: "array[int]"

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Room(NamedTuple):
    """What a runner is sized for."""

    pages: int
    context: int
    step_tokens: int
    sequences: int
    sampled: int  # rows of logits
    device: torch.device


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


def _slots(pages: Sequence[int], positions: range) -> list[int]:
    return [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]


class Runner:
    """Owns the cache and the buffers of a plan. They never move, so one recording serves every step of its shape."""

    def __init__(self, model: Model, precision: Precision, room: Room, slots: SlotPool | None = None) -> None:
        self.model, self.room, self._slots = model, room, slots or SlotPool(0, 0)
        self._recent = RecentPages(precision.recent, room.step_tokens, room.sequences)
        self._mixed = precision.recent > 0
        self._caches: list[Memory] = [
            state.allocate(room.pages, precision, self._recent.pool.capacity, room.device)
            if isinstance(state, PagedState)
            else state.allocate(self._slots.capacity, room.device)
            for state in model.states()
        ]
        self._recurrent = [part for cache in self._caches if isinstance(cache, StateSlots) for part in cache]
        widths = {"page_table": (-(-room.context // PAGE_SIZE),), "recent_table": (self._recent.most_each,)}
        most = Shape(room.step_tokens, room.sequences, room.sampled, room.sampled + room.step_tokens)
        self._mailboxes = {
            name: Mailbox((most.length_of(name), *widths.get(name, ())), torch.int32, room.device)
            for name in BatchPlan._fields
        }
        self._host: Any = BatchPlan(*(box.array for box in self._mailboxes.values()))  # type: ignore[arg-type]
        self.logits = large_zeros((room.sampled, model.vocabulary), torch.float32, room.device)
        self._scored_logits = large_zeros((_SCORED_AT_ONCE, model.vocabulary), torch.float32, room.device)
        self.replayer: Replayer[Shape, torch.Tensor] = Replayer(room.device)
        self.cost = StepCost()
        self.timed = False  # whether steps report to `cost`, for which the host must wait for a GPU

    def run(self, feeds: Sequence[Feed], sampled: list[int], kept: Sequence[int] = ()) -> torch.Tensor:
        """Leaves the logits of the `sampled` rows in `self.logits`, and returns the hidden states of the `kept`.

        Rows count the tokens of all feeds, end to end.
        """
        host, row = self._host, 0
        for index, (sequence, start, tokens) in enumerate(feeds):
            # A replay checks nothing. Token ids were checked on arrival, and pages come from the pool.
            stop = start + len(tokens)
            if not 0 <= start < stop <= min(self.room.context, len(sequence.pages) * PAGE_SIZE):
                raise RuntimeError(f"positions {start} to {stop} were scheduled without room for them")
            pages = -(-stop // PAGE_SIZE)
            host.page_table[index, :pages] = sequence.pages[:pages]
            positions, rows = range(start, stop), slice(row, row + stop - start)
            host.tokens[rows], host.positions[rows] = tokens, positions
            host.slots[rows] = _slots(sequence.pages, positions)
            row = host.query_starts[index + 1] = rows.stop
            host.kv_lengths[index] = stop
        if self._mixed:
            self._plan_recent(feeds)
        if self._recurrent:
            self._plan_recurrent(feeds)
        shape = Shape(row, len(feeds), len(sampled), len(sampled) + len(kept))
        host.output_rows[: shape.outputs] = [*sampled, *kept]
        longest = max(feed.stop for feed in feeds)
        self._send_plan(shape, longest)
        self.model.prepare(longest)
        began = time.perf_counter()
        if not self.model.recordable or row > max(shape.sampled, _FEW_TOKENS):
            return self.replayer.run_once(self.step, shape)
        hidden = self.replayer.run(self.step, shape, will_recur=row == shape.sampled)
        if self.timed and self.replayer.replayed and sampled:
            wait_for(self.room.device)
            self.cost.observe(row, time.perf_counter() - began)
        return hidden

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready, before any page is in use. Returns the launches of a step that decodes one token."""
        if self.model.recordable:
            return self.replayer.prepare(self.step, Shape(1, 1, 1, 1)).kernels
        trial = scheduler.Sequence([0])
        trial.pages.append(0)
        self.run([Feed(trial, 0, trial.tokens)], [0])
        return collections.Counter()

    def guessable(self, length: int) -> int:
        """How many guesses may follow `length` tokens, and still meet the cache as they would one by one."""
        return -length % PAGE_SIZE if self._mixed else self.room.context - length

    def _send_plan(self, shape: Shape, longest: int) -> None:
        for name, mailbox in self._mailboxes.items():
            mailbox.send(shape.length_of(name), *[-(-longest // PAGE_SIZE)] * (name == "page_table"))

    def _plan_recent(self, feeds: Sequence[Feed]) -> None:
        host = self._host
        self._recent.keep_only([(feed.sequence, feed.start) for feed in feeds])
        for index, feed in enumerate(feeds):
            window = self._recent.extend(feed.sequence, feed.start, feed.stop)
            rows, positions = (
                slice(*host.query_starts[index : index + 2]),
                range(feed.start - window.first, feed.stop - window.first),
            )
            host.recent_table[index, : len(window.pages)] = window.pages
            host.recent_slots[rows] = _slots(window.pages, positions)
            host.older_lengths[index], host.recent_lengths[index] = window.first, positions.stop

    def _plan_recurrent(self, feeds: Sequence[Feed]) -> None:
        for index, feed in enumerate(feeds):
            self._host.state_slots[index], self._host.fresh[index] = feed.sequence.slot, feed.start == 0
        for source, target in self._slots.copies:
            if source != target:
                ops.copy_pages(self._recurrent, torch.tensor([source]), torch.tensor([target]))
        self._slots.copies.clear()

    def step(self, shape: Shape) -> torch.Tensor:
        plan = BatchPlan(*(box.tensor[: shape.length_of(name)] for name, box in self._mailboxes.items()))
        hidden = self.model.hidden(plan, self._caches)
        self.model.logits(hidden[: shape.sampled], self.logits[: shape.sampled])
        return hidden[shape.sampled :]

    def score(self, hidden: torch.Tensor, wanted: Sequence[tuple[int, int]]) -> list[Score]:
        """For each row of `hidden`, `wanted` has the token to score and how many of the best ones to list."""
        scores: list[Score] = []
        for start in range(0, len(wanted), _SCORED_AT_ONCE):
            tokens, counts = zip(*wanted[start : start + _SCORED_AT_ONCE], strict=True)
            logits = self.model.logits(hidden[start : start + len(tokens)], self._scored_logits[: len(tokens)])
            logprobs = ops.token_logprobs(logits, torch.tensor(tokens, dtype=torch.int32, device=logits.device))
            scores += map(Score, logprobs.tolist(), map(best_tokens, logits, counts))
        return scores
