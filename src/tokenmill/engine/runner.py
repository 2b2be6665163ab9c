"""Turns scheduled spans into a plan, and runs the model on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import PAGE_SIZE, Precision, RecentPages
from ..decoding import Score, best_tokens
from ..formats import BatchPlan
from ..formats.memory import large_zeros
from ..kernels.replay import Replayer
from ..models import Model
from .scheduler import Span

_SCORED_AT_ONCE = 64  # rows of logits; a whole prompt's could take gigabytes


class Shape(NamedTuple):
    tokens: int
    sequences: int
    sampled: int  # the first outputs, which also go through the head
    outputs: int


def _lengths(shape: Shape) -> tuple[int, ...]:
    """Of the fields of a plan."""
    tokens, sequences, _, outputs = shape
    return tokens, tokens, tokens, sequences + 1, sequences, sequences, outputs, tokens, sequences, sequences, sequences


def _slots(pages: Sequence[int], positions: range) -> list[int]:
    return [pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]


class Runner:
    """Owns the cache and the buffers of a plan. They never move, so one recording serves every step of its shape."""

    def __init__(
        self, model: Model, precision: Precision, pages: int, context: int, step_tokens: int, max_sequences: int
    ) -> None:
        self._model, self._context = model, context
        self._recent = RecentPages(precision.recent, step_tokens, max_sequences)
        self._mixed = precision.recent > 0
        self._caches = [state.allocate(pages, precision, self._recent.pool.capacity) for state in model.states()]
        widths = {"page_table": (-(-context // PAGE_SIZE),), "recent_table": (self._recent.most_each,)}
        lengths = zip(BatchPlan._fields, _lengths(Shape(step_tokens, max_sequences, 0, step_tokens)), strict=True)
        self._plan = BatchPlan(*(large_zeros((n, *widths.get(name, ())), torch.int32) for name, n in lengths))
        self._host: Any = BatchPlan(*(buffer.numpy() for buffer in self._plan))  # type: ignore[arg-type]
        self.logits = large_zeros((max_sequences, model.vocabulary), torch.float32)
        self._scored_logits = large_zeros((_SCORED_AT_ONCE, model.vocabulary), torch.float32)
        self.replayer: Replayer[Shape, torch.Tensor] = Replayer()

    def run(self, spans: Sequence[Span[Any]], sampled: list[int], scored: list[int]) -> torch.Tensor:
        """Leaves the logits of the `sampled` rows in `self.logits`, and returns the hidden states of the `scored`.

        Rows count the tokens of all spans, end to end.
        """
        host, row = self._host, 0
        for index, (sequence, start, stop) in enumerate(spans):
            # A replay checks nothing. Token ids were checked on arrival, and pages come from the pool.
            if not 0 <= start < stop <= min(self._context, len(sequence.pages) * PAGE_SIZE, len(sequence.tokens)):
                raise RuntimeError(f"positions {start} to {stop} were scheduled without room for them")
            host.page_table[index, : len(sequence.pages)] = sequence.pages
            positions, rows = range(start, stop), slice(row, row + stop - start)
            host.tokens[rows], host.positions[rows] = sequence.tokens[start:stop], positions
            host.slots[rows] = _slots(sequence.pages, positions)
            row = host.query_starts[index + 1] = rows.stop
            host.kv_lengths[index] = stop
        if self._mixed:
            self._plan_recent(spans)
        shape = Shape(row, len(spans), len(sampled), len(sampled) + len(scored))
        host.output_rows[: shape.outputs] = sampled + scored
        self._model.prepare(max(span.stop for span in spans))
        return self.replayer.run(self.step, shape, may_recur=shape.tokens == shape.sampled)

    def _plan_recent(self, spans: Sequence[Span[Any]]) -> None:
        host = self._host
        self._recent.keep_only([(sequence, start) for sequence, start, _ in spans])
        for index, (sequence, start, stop) in enumerate(spans):
            window, rows = self._recent.extend(sequence, start, stop), slice(*host.query_starts[index : index + 2])
            host.recent_table[index, : len(window.pages)] = window.pages
            host.recent_slots[rows] = _slots(window.pages, range(start - window.first, stop - window.first))
            host.older_lengths[index], host.recent_lengths[index] = window.first, stop - window.first

    def step(self, shape: Shape) -> torch.Tensor:
        plan = BatchPlan(*(buffer[:length] for buffer, length in zip(self._plan, _lengths(shape), strict=True)))
        hidden = self._model.hidden(plan, self._caches)
        self._model.logits(hidden[: shape.sampled], self.logits[: shape.sampled])
        return hidden[shape.sampled :]

    def score(self, hidden: torch.Tensor, wanted: Sequence[tuple[int, int]]) -> list[Score]:
        """For each row of `hidden`, `wanted` has the token to score and how many of the best ones to list."""
        scores: list[Score] = []
        for start in range(0, len(wanted), _SCORED_AT_ONCE):
            tokens, counts = zip(*wanted[start : start + _SCORED_AT_ONCE], strict=True)
            logits = self._model.logits(hidden[start : start + len(tokens)], self._scored_logits[: len(tokens)])
            logprobs = ops.token_logprobs(logits, torch.tensor(tokens, dtype=torch.int32))
            scores += map(Score, logprobs.tolist(), map(best_tokens, logits, counts))
        return scores
