"""Turns the tokens of a step into a plan, and runs the model on it."""

import collections
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .. import ops
from ..cache import PAGE_SIZE, Precision, SlotPool
from ..decoding import Score, best_tokens
from ..models import Model
from ..runtime.devices import wait_for
from ..runtime.memory import large_zeros
from . import sequence as scheduled
from .cost import StepCost
from .worker import RunnerLimits, Shape, Worker

_SCORED_AT_ONCE = 64  # rows of logits; a whole prompt's could take gigabytes


class Feed(NamedTuple):
    """Tokens that go into a sequence's cache from position `start` on."""

    sequence: scheduled.Sequence
    start: int
    tokens: "array[int]"

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


def _slots(pages: Sequence[int], positions: range) -> list[int]:
    return [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]


class ModelRunner(Worker):
    def __init__(self, model: Model, precision: Precision, room: RunnerLimits, slots: SlotPool | None = None) -> None:
        self._slots = slots or SlotPool(0, 0)
        self._mixed = precision.recent > 0
        super().__init__(model, precision, room, self._slots.capacity)
        self._scored_logits = large_zeros((_SCORED_AT_ONCE, model.vocab_size), torch.float32, room.device)
        self.cost = StepCost()
        self.timed = False  # whether steps report to `cost`, for which the host must wait for a GPU

    def run(self, feeds: Sequence[Feed], sampled: list[int], kept: Sequence[int] = ()) -> torch.Tensor:
        """Leaves the logits of the `sampled` rows in `self.logits`, and returns the hidden states of the `kept`.

        Rows count the tokens of all feeds, end to end.
        """
        host = self._host
        row = 0
        for index, (sequence, start, tokens) in enumerate(feeds):
            # A replay checks nothing. Token ids were checked on arrival, and pages come from the pool.
            stop = start + len(tokens)
            if not 0 <= start < stop <= min(self.room.context, len(sequence.pages) * PAGE_SIZE):
                raise RuntimeError(f"positions {start} to {stop} were scheduled without room for them")
            pages = -(-stop // PAGE_SIZE)
            host.page_table[index, :pages] = sequence.pages[:pages]
            positions = range(start, stop)
            rows = slice(row, row + stop - start)
            host.tokens[rows] = tokens
            host.positions[rows] = positions
            host.slots[rows] = _slots(sequence.pages, positions)
            row = host.query_starts[index + 1] = rows.stop
            host.kv_lengths[index] = stop
        if self._mixed:
            self._plan_recent(feeds)
        copies = self._plan_recurrent(feeds) if self._recurrent else []
        shape = Shape(row, len(feeds), len(sampled), len(sampled) + len(kept))
        host.output_rows[: shape.outputs] = [*sampled, *kept]
        began = time.perf_counter()
        hidden = self.execute(shape, max(feed.stop for feed in feeds), np.array(copies, np.int32).reshape(-1, 2))
        if self.timed and self.replayer.replayed and sampled:
            wait_for(self.room.device)
            self.cost.observe(row, time.perf_counter() - began)
        return hidden

    def compile(self) -> collections.Counter[str]:
        if self.model.recordable:
            return super().compile()
        trial = scheduled.Sequence([0])
        trial.pages.append(0)
        self.run([Feed(trial, 0, trial.tokens)], [0])
        return collections.Counter()

    def guessable(self, length: int) -> int:
        """How many guesses may follow `length` tokens, and still meet the cache as they would one by one."""
        return -length % PAGE_SIZE if self._mixed else self.room.context - length

    def _plan_recent(self, feeds: Sequence[Feed]) -> None:
        host = self._host
        self._recent.keep_only(lambda sequence: sequence.computed if sequence.pages else None)
        for index, feed in enumerate(feeds):
            window = self._recent.extend(feed.sequence, feed.start, feed.stop)
            rows = slice(*host.query_starts[index : index + 2])
            positions = range(feed.start - window.first, feed.stop - window.first)
            host.recent_table[index, : len(window.pages)] = window.pages
            host.recent_slots[rows] = _slots(window.pages, positions)
            host.older_lengths[index], host.recent_lengths[index] = window.first, positions.stop

    def _plan_recurrent(self, feeds: Sequence[Feed]) -> list[tuple[int, int]]:
        """Returns the copies between slots that must come first."""
        for index, feed in enumerate(feeds):
            self._host.state_slots[index], self._host.fresh[index] = feed.sequence.slot, feed.start == 0
        copies = [(source, target) for source, target in self._slots.copies if source != target]
        self._slots.copies.clear()
        return copies

    def score(self, hidden: torch.Tensor, wanted: Sequence[tuple[int, int]]) -> list[Score]:
        """For each row of `hidden`, `wanted` has the token to score and how many of the best ones to list."""
        scores: list[Score] = []
        for start in range(0, len(wanted), _SCORED_AT_ONCE):
            tokens, counts = zip(*wanted[start : start + _SCORED_AT_ONCE], strict=True)
            logits = self.project(hidden[start : start + len(tokens)], self._scored_logits[: len(tokens)])
            logprobs = ops.token_logprobs(logits, torch.tensor(tokens, dtype=torch.int32, device=logits.device))
            scores += map(Score, logprobs.tolist(), map(best_tokens, logits, counts))
        return scores
