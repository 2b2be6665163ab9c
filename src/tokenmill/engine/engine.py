"""The loop: schedule, run, sample, hand out."""

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

from ..decoding import Sampler
from ..decoding.sampler import Shape as SamplerShape
from ..kernels.cpu import runtime
from .request import Request
from .runner import Feed, Runner, Shape
from .scheduler import Scheduler, Span


class Status(NamedTuple):
    running: int
    waiting: int
    pages_used: int
    pages_total: int
    preemptions: int


class Engine:
    """Any thread may call `step`, which advances every request and not only that thread's own. Nothing else waits."""

    def __init__(self, scheduler: Scheduler[Request], runner: Runner, sampler: Sampler, threads: int) -> None:
        self.scheduler, self._runner, self._sampler = scheduler, runner, sampler
        self._settings = {"target": runtime.settings().target, "fixed_threads": threads}
        self._lock = threading.Lock()
        self._arrived: collections.deque[Request] = collections.deque()
        self._abandoned: collections.deque[Request] = collections.deque()

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready by recording the step that decodes one token. Returns that step's launches."""
        with runtime.configured(**self._settings):
            kernels = self._record_sampling(False).kernels
            if not self._runner.model.recordable:
                return kernels
            return self._runner.replayer.record(self._runner.step, Shape(1, 1, 1, 1)).kernels + kernels

    def compile_all(self) -> None:
        """Also the kernels that only penalties and log-probabilities need."""
        with runtime.configured(**self._settings):
            self._record_sampling(True)

    def _record_sampling(self, extras: bool) -> runtime.Recording:
        return self._sampler.replayer.record(self._sampler.step, SamplerShape(1, extras, extras, False))

    @property
    def idle(self) -> bool:
        return not (self._arrived or self._abandoned or self.scheduler.waiting or self.scheduler.running)

    def status(self) -> Status:
        scheduler, pool = self.scheduler, self.scheduler.pool
        waiting = len(scheduler.waiting) + len(self._arrived)
        return Status(len(scheduler.running), waiting, pool.capacity - pool.free, pool.capacity, scheduler.preemptions)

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
                self.scheduler.start_over()
                raise

    def _advance(self, spans: list[Span[Request]]) -> None:
        ready: list[Request] = []
        sampled: list[int] = []
        scored: list[tuple[int, Request, int]] = []  # row, its request, the token that follows it
        row = 0
        for request, start, stop in spans:
            scored += [(row + p - start, request, request.tokens[p + 1]) for p in request.unscored(start, stop)]
            row += stop - start
            if stop == len(request.tokens) and request.job.max_tokens:
                ready.append(request)
                sampled.append(row - 1)

        feeds = [Feed(request, start, request.tokens[start:stop]) for request, start, stop in spans]
        hidden = self._runner.run(feeds, sampled, [row for row, _, _ in scored])
        scores = self._runner.score(hidden, [(token, request.params.top_logprobs) for _, request, token in scored])
        choices = self._sampler(ready) if ready else []

        # Only now does a request change, so after a step that fails or is interrupted it can simply go on.
        for (_, request, _), score in zip(scored, scores, strict=True):
            request.job.prompt_scores.append(score)
        for request, choice in zip(ready, choices, strict=True):
            request.accept(*choice)
        for request, _, stop in spans:
            self.scheduler.settle(request, stop)
            if stop == len(request.tokens) and not request.finished:
                request.end_without_output()
            if request.finished:
                self.scheduler.remove(request)
