"""The engine that embeds and reranks. A step runs prompts, and pools the hidden states of those that it ends."""

import weakref

import numpy as np

from ..layers.pooler import Pooler
from .core import EngineCore
from .request import Request
from .runner import ModelInput, ModelRunner
from .scheduler import Scheduler
from .signals import DeferredSignals


class PoolingEngine(EngineCore):
    def __init__(self, scheduler: Scheduler[Request], runner: ModelRunner, pooler: Pooler, threads: int) -> None:
        super().__init__(scheduler, runner, threads)
        self._pooler = pooler
        # A sequence is pooled whole at its end, so that its bits do not depend on its chunks.
        self._states: weakref.WeakKeyDictionary[Request, np.ndarray] = weakref.WeakKeyDictionary()

    def _step(self, signals: DeferredSignals) -> None:
        if not (scheduled := self.scheduler.schedule()):
            return
        inputs = [ModelInput(request, start, request.tokens[start:stop]) for request, start, stop in scheduled]
        spans = [
            range(max(start, r.parent.pooled.start), min(stop, r.parent.pooled.stop)) for r, start, stop in scheduled
        ]
        rows: list[int] = []
        row = 0
        for given, span in zip(inputs, spans, strict=True):
            rows += range(row + span.start - given.start, row + span.stop - given.start)
            row += len(given.tokens)
        with signals.interruptible():
            hidden = self.runner.run(inputs, [], rows, self.cache.take_state_copies()).numpy(force=True)
        row = 0
        for (request, _, stop), span in zip(scheduled, spans, strict=True):
            pooled = request.parent.pooled
            if span:
                if request not in self._states:
                    self._states[request] = np.empty((len(pooled), hidden.shape[1]), np.float32)
                self._states[request][span.start - pooled.start : span.stop - pooled.start] = hidden[
                    row : row + len(span)
                ]
                row += len(span)
            self.cache.commit(request, stop)
            if stop == len(request.tokens):
                request.end_without_output(self._pooler(self._states.pop(request), pooled.start))
                self.scheduler.remove(request)
