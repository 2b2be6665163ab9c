"""Turns the tokens of a step into a batch, and has a model run on it."""

import collections
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ops
from ..cache import (
    PAGE_SIZE,
    BatchEntry,
    CachedSequence,
    CacheSpec,
    ForwardMode,
    KVCacheConfig,
    KVCacheManager,
    Step,
    StepImages,
)
from ..decoding import Score, best_tokens
from ..models import Model
from ..runtime.memory import large_zeros
from .executor import Executor, MultiRankExecutor
from .ranks import Ranks
from .worker import Worker

_SCORED_AT_ONCE = 64  # rows of logits; a whole prompt's could take gigabytes


class ModelInput(NamedTuple):
    """Tokens that go into a sequence's cache from position `start` on."""

    sequence: CachedSequence
    start: int
    tokens: "array[int]"

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class ModelRunner:
    """Runs one network: the model, or one that drafts for it. All have their pages from the same manager."""

    def __init__(
        self,
        model: Model,
        specs: Sequence[CacheSpec],
        cache: KVCacheManager,
        config: KVCacheConfig,
        *,
        max_sampled: int,
        device: torch.device,
        ranks: Ranks | None,
    ) -> None:
        """`config` is the manager's, with this network's own precision, context and tokens in a step."""
        self.model = model
        self.cache = cache
        self.config = config
        self.device = device
        self.ranks = ranks
        can_record = ranks is None or ranks.can_record
        self.worker = Worker(model, specs, config, max_sampled=max_sampled, device=device, can_record=can_record)
        self.logits = self.worker.logits
        self.executor = MultiRankExecutor(self.worker, ranks) if ranks and ranks.share_steps else Executor(self.worker)
        self._scored_logits = large_zeros((_SCORED_AT_ONCE, model.vocab_size), torch.float32, device)

    def run(
        self,
        inputs: Sequence[ModelInput],
        sampled: Sequence[int],
        kept: Sequence[int] = (),
        state_copies: Sequence[tuple[int, int]] = (),
        *,
        has_drafts: bool = False,
        images: StepImages | None = None,
    ) -> torch.Tensor:
        """Leaves the logits of the `sampled` rows in `self.logits`, and returns the hidden states of the `kept`.

        Rows count the tokens of all inputs, end to end.
        """
        step = Step([self._entry(one) for one in inputs], sampled_rows=sampled, hidden_rows=kept, images=images)
        if has_drafts and self.config.working_slots:
            step = step._replace(mode=ForwardMode.VERIFY, journal_rows=range(step.descriptor.tokens))
        return self.executor.execute_model(step, state_copies)

    def accept(self, given: ModelInput, row: int) -> None:
        """Takes a sequence's recurrent state through tokens that the last step, which had drafts, ran from `row` on."""
        rows = range(row, row + len(given.tokens))
        self.executor.execute_model(Step([self._entry(given)], mode=ForwardMode.ACCEPT, journal_rows=rows), ())

    def _entry(self, given: ModelInput) -> BatchEntry:
        """A replay checks nothing. Token ids were checked on arrival, and pages come from the pools."""
        entry = self.cache.batch_entry(*given)
        allocated = min(map(len, entry.page_tables)) * PAGE_SIZE
        if not 0 <= given.start < given.stop <= min(self.config.context, allocated):
            raise RuntimeError(f"positions {given.start} to {given.stop} were scheduled without room for them")
        return entry._replace(recent=None) if entry.recent and not self.config.precision.recent else entry

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready. A model that cannot be recorded has to run a step for that."""
        if not self.model.recordable:
            trial = CachedSequence([0])
            self.cache.admit(trial)
            inputs = [ModelInput(trial, 0, trial.tokens[: self.cache.schedule(trial, 1)])]
            self.run(inputs, sampled=[0][: len(self.logits)], kept=[0])
            self.cache.free(trial)
        return self.worker.compile()

    def rehearse(self, image_depth: int = 0) -> None:
        self.worker.rehearse(0 if self.ranks and self.ranks.share_steps else image_depth)  # only one has the tower

    def score(self, hidden: torch.Tensor, wanted: Sequence[tuple[int, int]]) -> list[Score]:
        """For each row of `hidden`, `wanted` has the token to score and how many of the best ones to list."""
        scores: list[Score] = []
        for start in range(0, len(wanted), _SCORED_AT_ONCE):
            tokens, counts = zip(*wanted[start : start + _SCORED_AT_ONCE], strict=True)
            rows = hidden[start : start + len(tokens)]
            logits = self.executor.compute_logits(rows, self._scored_logits[: len(tokens)])
            logprobs = ops.token_logprobs(logits, torch.tensor(tokens, dtype=torch.int32, device=logits.device))
            scores += map(Score, logprobs.tolist(), map(best_tokens, logits, counts))
        return scores
