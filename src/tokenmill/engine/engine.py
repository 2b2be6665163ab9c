"""The engine that generates. A step of continuous batching schedules, runs the model, samples and delivers."""

import collections
import itertools
import time
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import torch

from .. import runtime
from ..decoding import Sampler
from ..decoding.sampler import SamplingDescriptor
from ..runtime.replay import Recording
from ..structured_output import wait_for_masks
from .core import EngineCore
from .drafting import Speculator
from .image_encoder import ImageEncoder
from .request import Request
from .runner import ModelInput, ModelRunner
from .scheduler import ScheduledTokens, Scheduler, SchedulerOutput
from .signals import DeferredSignals

DraftTokens: TypeAlias = "dict[Request, array[int]]"  # in the order of the schedule
_NO_DRAFT = array("i")
# A step waits for masks for up to this share of its own time. A request whose mask is later sits out the next step.
_MASK_GRACE = 0.5
_LONE_MASK_SECONDS = 0.002  # the wait when no other request is there to be kept waiting


class Engine(EngineCore):
    def __init__(
        self,
        scheduler: Scheduler[Request],
        runner: ModelRunner,
        sampler: Sampler,
        speculator: Speculator | None,
        image_encoder: ImageEncoder | None,
        threads: int,
    ) -> None:
        super().__init__(scheduler, runner, threads)
        self._sampler = sampler
        self._speculator = speculator
        self.image_encoder = image_encoder

    def compile(self) -> collections.Counter[str]:
        with runtime.configured(**self._settings):
            return super().compile() + self._record_sampling(False).kernels

    def _compile_others(self) -> None:
        self._record_sampling(True)
        super()._compile_others()

    def _rehearse(self) -> None:
        self.runner.rehearse(self.image_encoder.vision.depth if self.image_encoder else 0)
        for runner in self._speculator.runners if self._speculator else ():
            runner.rehearse()
        self._sampler.rehearse()
        if self.image_encoder:
            self.image_encoder.rehearse()

    def _record_sampling(self, extras: bool) -> Recording:
        return self._sampler.replayer.prepare(
            self._sampler.step, SamplingDescriptor(rows=1, penalties=extras, logprobs=extras, steered=False)
        )

    def _step(self, signals: DeferredSignals) -> None:
        self._remove_finished(self._take_masks(self._awaiting_masks, 0))
        if scheduled := self.scheduler.schedule():
            self._advance(scheduled, signals)
        else:
            self._remove_finished(self._take_masks(self._awaiting_masks, _LONE_MASK_SECONDS))
        if self.image_encoder and (waiting := self.scheduler.unencoded):
            self.scheduler.unencoded = None
            self._remove_finished(self.image_encoder.take_turn(waiting, is_busy=bool(scheduled)))

    def _take_masks(self, requests: Sequence[Request], seconds: float) -> list[Request]:
        """Waits up to `seconds` for the masks that these requests have asked for. Returns those that got theirs."""
        if not self._awaiting_masks:
            return []
        matchers = {request: request.matcher for request in requests if request.matcher and request.mask_asked}
        wait_for_masks(matchers.values(), seconds)
        served = [request for request, matcher in matchers.items() if matcher.ready]
        for request in served:
            request.take_mask()
        self._awaiting_masks = [request for request in self._awaiting_masks if request.mask_asked]
        return served

    def _advance(self, scheduled: SchedulerOutput[Request], signals: DeferredSignals) -> None:
        began = time.perf_counter()
        drafts = self._speculator.draft(scheduled) if self._speculator else {}
        draft_tokens = {request: draft.tokens for request, draft in drafts.items() if draft.tokens}
        for request in draft_tokens:
            self.cache.add_drafts(request)
        ready, hidden = self._run(scheduled, draft_tokens, signals)
        grace = _MASK_GRACE * (time.perf_counter() - began)
        self._sample(ready, draft_tokens, max(grace, _LONE_MASK_SECONDS) if len(self.scheduler.groups) == 1 else grace)

        # The last token of a sequence that has grown is not in the cache yet.
        committed = [
            ScheduledTokens(request, start, max(stop, len(request.tokens) - 1) if request in draft_tokens else stop)
            for request, start, stop in scheduled
        ]
        if self._speculator:
            self._speculator.follow(drafts, committed, hidden)
        row = 0
        for (request, start, stop), (_, _, valid) in zip(scheduled, committed, strict=True):
            end = stop + len(draft_tokens.get(request, _NO_DRAFT))
            if request in draft_tokens and self.cache.settle_drafts(request, valid < end) and not request.finished:
                self.runner.accept(ModelInput(request, start, request.tokens[start:valid]), row)
            row += end - start
            self.cache.commit(request, valid)
            if request.image_rows and valid >= request.prompt_length:
                request.image_rows.clear()
            if valid == len(request.tokens) and not request.finished:
                request.end_without_output()
            if request.finished:
                self.scheduler.remove(request)

    def _run(
        self, scheduled: SchedulerOutput[Request], draft_tokens: DraftTokens, signals: DeferredSignals
    ) -> tuple[list[Request], Sequence[torch.Tensor]]:
        """Runs the model and scores prompts. Returns who draws a token and, if drafters want them, hidden states.

        The logits have a row for each request that draws, and then those after each one's draft tokens.
        """
        inputs = [
            ModelInput(request, start, request.tokens[start:stop] + draft_tokens.get(request, _NO_DRAFT))
            for request, start, stop in scheduled
        ]
        ready: dict[Request, int] = {}
        draft_rows: list[int] = []
        scored: list[tuple[int, Request, int]] = []  # row, its request, the token that follows it
        row = 0
        for (request, start, stop), given in zip(scheduled, inputs, strict=True):
            scored += [(row + p - start, request, request.tokens[p + 1]) for p in request.unscored(start, stop)]
            if stop == len(request.tokens) and request.parent.max_tokens:
                ready[request] = row + stop - start - 1
            draft_rows += range(row + stop - start, row + len(given.tokens))
            row += len(given.tokens)

        keeps_all_rows = self._speculator and self._speculator.wants_hidden
        wanted = [row for row, _, _ in scored]
        copies = self.cache.take_state_copies()
        encoder = self.image_encoder
        images = encoder.inputs_of([part.sequence for part in scheduled], inputs) if encoder else None
        with signals.interruptible():
            hidden = self.runner.run(
                inputs,
                [*ready.values(), *draft_rows],
                range(row) if keeps_all_rows else wanted,
                copies,
                has_drafts=bool(draft_rows),
                images=images,
            )
        if scored:
            asked = [(token, request.params.top_logprobs) for _, request, token in scored]
            for (_, request, _), score in zip(
                scored, self.runner.score(hidden[wanted] if keeps_all_rows else hidden, asked), strict=True
            ):
                request.parent.prompt_scores.append(score)
        return list(ready), hidden.split_with_sizes([len(given.tokens) for given in inputs]) if keeps_all_rows else ()

    def _sample(self, requests: list[Request], draft_tokens: DraftTokens, mask_seconds: float) -> None:
        """Draws a token for each request, and then another for as long as it drew the next draft token.

        Each draw sees the request as the last one left it, so penalties, grammars and stops need not know of drafts.
        """
        starts = itertools.accumulate(map(len, draft_tokens.values()), initial=len(requests))
        rows = dict(zip(draft_tokens, starts, strict=False))
        sources: list[int] = []
        for request, tokens in draft_tokens.items():
            request.drafted_tokens += len(tokens)
            self._drafted_tokens += len(tokens)
        deadline = time.perf_counter() + mask_seconds
        for depth in itertools.count():
            if not requests:
                return
            accepted = []
            for request, (token, score) in zip(requests, self._sampler(requests, sources), strict=True):
                is_accepted = token in draft_tokens.get(request, _NO_DRAFT)[depth : depth + 1]
                request.accepted_tokens += is_accepted
                self._accepted_tokens += is_accepted
                request.accept(token, score)
                self._awaiting_masks += [request] * bool(request.mask_asked)
                accepted += [request] * is_accepted
            self._take_masks(requests, deadline - time.perf_counter())
            requests = [request for request in accepted if not request.finished and not request.mask_asked]
            sources = [rows[request] + depth for request in requests]
