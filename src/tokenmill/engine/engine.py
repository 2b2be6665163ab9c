"""The loop: schedule, run, sample, hand out."""

import collections
import threading
from collections.abc import Iterable

from ..decoding import Sampler
from ..decoding.sampler import Shape as SamplerShape
from ..kernels.cpu import runtime
from .request import Request
from .runner import Runner, Shape
from .scheduler import Scheduler, Span


class Engine:
    """Any thread may call `step`, which advances every request and not only that thread's own."""

    def __init__(self, scheduler: Scheduler[Request], runner: Runner, sampler: Sampler, threads: int) -> None:
        self.scheduler, self._runner, self._sampler = scheduler, runner, sampler
        self._settings = {"target": runtime.settings().target, "fixed_threads": threads}
        self._lock = threading.Lock()
        self._abandoned: collections.deque[Request] = collections.deque()

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready by recording the step that decodes one token. Returns that step's launches."""
        with runtime.configured(**self._settings):
            model = self._runner.replayer.record(self._runner.step, Shape(1, 1, 1, 1))
            return (
                model.kernels + self._sampler.replayer.record(self._sampler.step, SamplerShape(1, False, False)).kernels
            )

    def add(self, requests: Iterable[Request]) -> None:
        with self._lock:
            for request in requests:
                self.scheduler.add(request)

    def abandon(self, requests: Iterable[Request]) -> None:
        """Never waits: the garbage collector may call this, by closing a stream, in the middle of a step."""
        self._abandoned += (request for request in requests if not request.finished)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_abandoned()
            finally:
                self._lock.release()

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            self.scheduler.remove(self._abandoned.popleft())

    def step(self) -> None:
        with self._lock, runtime.configured(**self._settings):
            self._drop_abandoned()
            if spans := self.scheduler.schedule():
                self._advance(spans)

    def _advance(self, spans: list[Span[Request]]) -> None:
        ready: list[Request] = []
        sampled: list[int] = []
        scored: list[tuple[int, Request, int]] = []  # row, its request, the token that follows it
        row = 0
        for request, start, stop in spans:
            scored += [(row + p - start, request, request.tokens[p + 1]) for p in request.unscored(start, stop)]
            row += stop - start
            if stop == len(request.tokens) and request.max_tokens:
                ready.append(request)
                sampled.append(row - 1)

        hidden = self._runner.run(spans, sampled, [row for row, _, _ in scored])
        scores = self._runner.score(hidden, [token for _, _, token in scored]) if scored else []
        tokens, logprobs = self._sampler(ready) if ready else ([], [])

        # Only now does anything change, so a step that fails or is interrupted can simply be run again.
        for (_, request, _), score in zip(scored, scores, strict=True):
            request.prompt_logprobs.append(score)
        for request, token, logprob in zip(ready, tokens, logprobs, strict=True):
            request.accept(token, logprob)
        for request, _, stop in spans:
            request.computed = stop
            if stop == len(request.tokens):
                request.end_without_output()
            if request.finished:
                self.scheduler.remove(request)
