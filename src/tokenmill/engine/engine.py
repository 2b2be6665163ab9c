"""The loop: schedule, run, sample, hand out."""

import collections
import itertools
import threading
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from ..decoding import Sampler
from ..decoding.sampler import Shape as SamplerShape
from ..kernels.cpu import runtime
from ..kernels.replay import Recording
from .drafting import Speculator
from .request import Request
from .runner import Feed, Runner
from .scheduler import Scheduler, Span

Guesses: TypeAlias = "dict[Request, array[int]]"  # in the order of the spans
_NO_GUESSES = array("i")


class Status(NamedTuple):
    running: int
    waiting: int
    pages_used: int
    pages_total: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    expert_moves: int
    expert_imbalance: float  # the busiest rank's load over the mean, in the worst layer


class Engine:
    """Any thread may call `step`, which advances every request and not only that thread's own. Nothing else waits."""

    def __init__(
        self,
        scheduler: Scheduler[Request],
        runner: Runner,
        sampler: Sampler,
        speculator: Speculator | None,
        threads: int,
    ) -> None:
        self._speculator, self._drafted, self._confirmed = speculator, 0, 0
        self.scheduler, self._runner, self._sampler = scheduler, runner, sampler
        self.ranks = runner.room.ranks
        self._settings = {"target": runtime.settings().target, "fixed_threads": threads}
        self._lock = threading.Lock()
        self._arrived: collections.deque[Request] = collections.deque()
        self._abandoned: collections.deque[Request] = collections.deque()

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready by recording the step that decodes one token. Returns that step's launches."""
        with runtime.configured(**self._settings):
            return self._runner.compile() + self._record_sampling(False).kernels

    def compile_all(self) -> None:
        """Also the kernels that only penalties and log-probabilities need."""
        with runtime.configured(**self._settings):
            self._record_sampling(True)

    def _record_sampling(self, extras: bool) -> Recording:
        return self._sampler.replayer.prepare(self._sampler.step, SamplerShape(1, extras, extras, False))

    @property
    def idle(self) -> bool:
        return not (self._arrived or self._abandoned or self.scheduler.waiting or self.scheduler.running)

    def status(self) -> Status:
        scheduler, pool = self.scheduler, self.scheduler.pool
        waiting = len(scheduler.waiting) + len(self._arrived)
        pages = pool.capacity - pool.free, pool.capacity
        spread = self.ranks and self.ranks.spread
        experts = (spread.moves, spread.worst_imbalance()) if spread else (0, 1.0)
        guesses = self._drafted, self._confirmed
        return Status(len(scheduler.running), waiting, *pages, scheduler.preemptions, *guesses, *experts)

    def check_ranks(self) -> None:
        """Raises `RanksLost` if one has died, even while the engine is idle."""
        if self.ranks:
            self.ranks.crew.check()

    def add(self, requests: Sequence[Request]) -> None:
        self._arrived += requests

    def abandon(self, requests: Sequence[Request]) -> None:
        """The garbage collector may call this, by closing a stream, in the middle of a step."""
        self._abandoned += [request for request in requests if not request.finished]
        if self._lock.acquire(blocking=False):
            try:
                self._take_news()
            finally:
                self._lock.release()

    def _take_news(self) -> None:
        abandoned = len(self._abandoned)  # these have surely arrived
        while self._arrived:
            self.scheduler.add(self._arrived[0])
            self._arrived.popleft()
        for _ in range(abandoned):
            self.scheduler.remove(self._abandoned.popleft())

    def step(self) -> None:
        with self._lock, runtime.configured(**self._settings):
            self._take_news()
            try:
                if spans := self.scheduler.schedule():
                    self._advance(spans)
            except BaseException:
                for request in [request for request in self.scheduler.running if request.finished]:
                    self.scheduler.remove(request)
                self.scheduler.start_over()
                raise

    def _advance(self, spans: list[Span[Request]]) -> None:
        drafts = self._speculator.draft(spans) if self._speculator else {}
        guesses = {request: draft.tokens for request, draft in drafts.items() if draft.tokens}
        widened = [self.scheduler.widen(s, len(guesses[s.sequence])) if s.sequence in guesses else s for s in spans]
        ready, hidden = self._run(spans, guesses)
        self._sample(ready, guesses)

        # The last token of a sequence that has grown is not in the cache yet.
        settled = [
            Span(request, start, max(stop, len(request.tokens) - 1) if request in guesses else stop)
            for request, start, stop in spans
        ]
        if self._speculator:
            self._speculator.follow(drafts, settled, hidden)
        for span, (request, _, valid) in zip(widened, settled, strict=True):
            self.scheduler.settle(span, valid)
            if valid == len(request.tokens) and not request.finished:
                request.end_without_output()
            if request.finished:
                self.scheduler.remove(request)

    def _run(self, spans: list[Span[Request]], guesses: Guesses) -> tuple[list[Request], Sequence[torch.Tensor]]:
        """Runs the model and scores prompts. Returns who draws a token and, if drafters want them, hidden states.

        The logits have a row for each request that draws, and then those after each one's guesses.
        """
        feeds = [
            Feed(request, start, request.tokens[start:stop] + guesses.get(request, _NO_GUESSES))
            for request, start, stop in spans
        ]
        ready: dict[Request, int] = {}
        guessed: list[int] = []
        scored: list[tuple[int, Request, int]] = []  # row, its request, the token that follows it
        row = 0
        for (request, start, stop), feed in zip(spans, feeds, strict=True):
            scored += [(row + p - start, request, request.tokens[p + 1]) for p in request.unscored(start, stop)]
            if stop == len(request.tokens) and request.job.max_tokens:
                ready[request] = row + stop - start - 1
            guessed += range(row + stop - start, row + len(feed.tokens))
            row += len(feed.tokens)

        whole, wanted = self._speculator and self._speculator.wants_hidden, [row for row, _, _ in scored]
        hidden = self._runner.run(feeds, [*ready.values(), *guessed], range(row) if whole else wanted)
        if scored:
            asked = [(token, request.params.top_logprobs) for _, request, token in scored]
            for (_, request, _), score in zip(
                scored, self._runner.score(hidden[wanted] if whole else hidden, asked), strict=True
            ):
                request.job.prompt_scores.append(score)
        return list(ready), hidden.split_with_sizes([len(feed.tokens) for feed in feeds]) if whole else ()

    def _sample(self, requests: list[Request], guesses: Guesses) -> None:
        """Draws a token for each request, and then another for as long as it drew what was guessed.

        Each draw sees the request as the last one left it, so penalties, grammars and stops need not know of guesses.
        """
        starts = itertools.accumulate(map(len, guesses.values()), initial=len(requests))
        rows = dict(zip(guesses, starts, strict=False))
        sources: list[int] = []
        for request, tokens in guesses.items():
            request.drafted, self._drafted = request.drafted + len(tokens), self._drafted + len(tokens)
        for depth in itertools.count():
            if not requests:
                return
            drawn, requests = zip(requests, self._sampler(requests, sources), strict=True), []
            for request, (token, score) in drawn:
                right = token in guesses.get(request, _NO_GUESSES)[depth : depth + 1]
                request.confirmed, self._confirmed = request.confirmed + right, self._confirmed + right
                request.accept(token, score)
                if right and not request.finished:
                    requests.append(request)
            sources = [rows[request] + depth for request in requests]
