"""Turns scheduled spans into a plan, and runs the model on it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import ops
from ..cache import PAGE_SIZE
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


class Runner:
    """Owns the cache and the buffers of a plan. They never move, so one recording serves every step of its shape."""

    def __init__(
        self, model: Model, kv_dtype: torch.dtype, pages: int, context: int, step_tokens: int, max_sequences: int
    ) -> None:
        self._model, self._context = model, context
        self._caches = [state.allocate(pages, kv_dtype) for state in model.states()]
        shapes = {
            "query_starts": (max_sequences + 1,),
            "kv_lengths": (max_sequences,),
            "page_table": (max_sequences, -(-context // PAGE_SIZE)),
        }
        self._plan = BatchPlan(
            *(large_zeros(shapes.get(name, (step_tokens,)), torch.int32) for name in BatchPlan._fields)
        )
        self._host: Any = BatchPlan(*(buffer.numpy() for buffer in self._plan))  # type: ignore[arg-type]
        self.logits = large_zeros((max_sequences, model.vocabulary), torch.float32)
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
            host.slots[rows] = [sequence.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]
            row = host.query_starts[index + 1] = rows.stop
            host.kv_lengths[index] = stop
        shape = Shape(row, len(spans), len(sampled), len(sampled) + len(scored))
        host.output_rows[: shape.outputs] = sampled + scored
        self._model.prepare(max(span.stop for span in spans))
        return self.replayer.run(self.step, shape, may_recur=shape.tokens == shape.sampled)

    def step(self, shape: Shape) -> torch.Tensor:
        lengths = (shape.tokens,) * 3 + (shape.sequences + 1, shape.sequences, shape.sequences, shape.outputs)
        plan = BatchPlan(*(buffer[:length] for buffer, length in zip(self._plan, lengths, strict=True)))
        hidden = self._model.hidden(plan, self._caches)
        self._model.logits(hidden[: shape.sampled], self.logits[: shape.sampled])
        return hidden[shape.sampled :]

    def score(self, hidden: torch.Tensor, tokens: Sequence[int]) -> list[float]:
        """The log-probability that each row of `hidden` gives its token."""
        logits = torch.empty(_SCORED_AT_ONCE, self._model.vocabulary, dtype=torch.float32)
        pieces = zip(
            hidden.split(_SCORED_AT_ONCE), torch.tensor(tokens, dtype=torch.int32).split(_SCORED_AT_ONCE), strict=True
        )
        scores = (ops.token_logprobs(self._model.logits(rows, logits[: len(rows)]), ids) for rows, ids in pieces)
        return [score for piece in scores for score in piece.tolist()]
