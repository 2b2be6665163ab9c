"""The engine core: it takes requests from any thread, and lets one thread at a time run a step."""

import abc
import collections
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

from .. import runtime
from ..runtime.devices import is_gpu
from .request import Request
from .runner import ModelRunner
from .scheduler import Scheduler
from .signals import DeferredSignals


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


class EngineCore(abc.ABC):
    """Any thread may call `step`, which advances every request and not only that thread's own. Nothing else waits."""

    def __init__(self, scheduler: Scheduler[Request], runner: ModelRunner, threads: int) -> None:
        self._drafted_tokens = 0
        self._accepted_tokens = 0
        self.scheduler = scheduler
        self.runner = runner
        self.ranks = runner.ranks
        self.cache = scheduler.cache
        self._settings = {"target": runtime.settings().target, "fixed_threads": threads}
        self._pid = os.getpid()
        self._has_all_kernels = False
        self._lock = threading.Lock()  # held through a step, and never waited for
        self._unlocked = threading.Condition()
        self._awaiting_masks: list[Request] = []
        self._arrived: collections.deque[Request] = collections.deque()
        self._abandoned: collections.deque[Request] = collections.deque()

    def compile(self) -> collections.Counter[str]:
        """Makes the kernels ready by recording a step of one token. Returns that step's launches."""
        with runtime.configured(**self._settings):
            return self.runner.compile()

    def compile_all(self) -> None:
        """Also compiles the kernels that only some requests need. It must come before the first request."""
        if not self._has_all_kernels:
            with runtime.configured(**self._settings):
                self._compile_others()
            self._has_all_kernels = True

    def _compile_others(self) -> None:
        if is_gpu(self.runner.device):  # on the CPU, a variant serves steps of every size
            self._rehearse()

    def _rehearse(self) -> None:
        self.runner.rehearse()

    @property
    def idle(self) -> bool:
        """Whether a step would do nothing: there is no request, or each waits for its reader."""
        if self._arrived or self._abandoned or self._awaiting_masks:
            return False
        return all(group.paused for group in list(self.scheduler.groups))

    def status(self) -> Status:
        scheduler = self.scheduler
        expert_parallelism = self.ranks.expert_parallelism if self.ranks else None
        return Status(
            running=len(scheduler.running),
            waiting=scheduler.waiting + len(self._arrived),
            pages_used=self.cache.pages_used,
            pages_total=self.cache.pages_total,
            preemptions=scheduler.preemptions,
            drafted_tokens=self._drafted_tokens,
            accepted_tokens=self._accepted_tokens,
            expert_moves=expert_parallelism.moves if expert_parallelism else 0,
            expert_imbalance=expert_parallelism.worst_imbalance() if expert_parallelism else 1.0,
        )

    def check_ranks(self) -> None:
        """Raises `RanksLost` if one has died, even while the engine is idle."""
        if self.ranks:
            self.ranks.coordinator.check()

    def add(self, requests: Sequence[Request]) -> None:
        self._check_process()
        self._arrived += requests

    def abandon(self, requests: Sequence[Request]) -> None:
        """The garbage collector may call this, by closing a stream, in the middle of a step."""
        unfinished = [request for request in requests if not request.finished]
        if not unfinished or os.getpid() != self._pid:
            return
        with DeferredSignals():
            self._abandoned += unfinished
            if self._lock.acquire(blocking=False):
                self._unlock()

    def _check_process(self) -> None:
        """A forked child has its own copy of the cache, so it may go on with an engine that was at rest."""
        if os.getpid() == self._pid:
            return
        if self.ranks or is_gpu(self.runner.device):
            raise RuntimeError("an LLM on a GPU or on several ranks cannot be used in a forked process")
        if self._lock.locked() or self._arrived or self.scheduler.groups:
            raise RuntimeError("this LLM was generating when the process was forked; make a new one in the child")
        self._pid = os.getpid()
        self._unlocked = threading.Condition()

    def _take_news(self) -> None:
        abandoned = len(self._abandoned)  # these have surely arrived, if they ever will
        while self._arrived:
            self._accept(self._arrived[0])
            self._arrived.popleft()
        for _ in range(abandoned):
            request = self._abandoned.popleft()
            request.close()
            self._drop(request)

    def _accept(self, request: Request) -> None:
        self.scheduler.add(request)

    def _drop(self, request: Request) -> None:
        self.scheduler.remove(request)

    def _unlock(self) -> None:
        try:
            self._take_news()
        finally:
            with self._unlocked:
                self._lock.release()
                self._unlocked.notify_all()

    def step(self) -> None:
        """Runs a step or, if another thread is running one, waits for that to end.

        Ctrl-C takes effect when the step has ended. A second one also interrupts the model's forward pass.
        """
        self._check_process()
        with DeferredSignals() as signals:
            with self._unlocked:
                if not self._lock.acquire(blocking=False):
                    self._unlocked.wait()
                    return
            try:
                with runtime.configured(**self._settings):
                    self._take_news()
                    self._step(signals)
            except BaseException:
                self._remove_finished(self.scheduler.running)
                self.scheduler.preempt_all()
                self.cache.reset()
                raise
            finally:
                self._unlock()

    @abc.abstractmethod
    def _step(self, signals: DeferredSignals) -> None: ...

    def _remove_finished(self, requests: Sequence[Request]) -> None:
        for request in [request for request in requests if request.finished]:
            self.scheduler.remove(request)
