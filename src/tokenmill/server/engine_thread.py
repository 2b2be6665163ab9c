"""Steps the engine on a thread of its own, and carries its chunks to the event loop, once a step."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator

from ..engine import Chunk
from ..engine.engine import Engine
from ..engine.request import Request
from ..parallel import RanksLost
from .errors import ApiError, invalid
from .metrics import Metrics

_log = logging.getLogger(__name__)


def _dead(cause: BaseException | None = None) -> ApiError:
    return ApiError(503, str(cause) if isinstance(cause, RanksLost) else "the engine has stopped", code="engine_dead")


class Generation:
    """The sequences of one HTTP request, as the event loop sees them."""

    def __init__(self, sequences: int, metrics: Metrics) -> None:
        self.unfinished = sequences
        self.requests: list[Request] = []
        self.error: ApiError | None = None
        self._metrics = metrics
        self._inbox: list[Chunk] = []
        self._news = asyncio.Event()
        self._arrival = time.monotonic()
        self._first_token: dict[tuple[int, int], float] = {}

    def receive(self, chunk: Chunk, now: float) -> None:
        if isinstance(chunk._error, ValueError):  # such as a grammar that has run into its limits
            self.fail(invalid(None, str(chunk._error)))
        elif chunk._error:
            _log.error("A request failed", exc_info=chunk._error)
            self.fail(ApiError(500, "generation failed; the server's log says why"))
        else:
            self._measure(chunk, now)
            self.unfinished -= chunk.completion is not None
            self._inbox.append(chunk)
            self._news.set()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._news.set()

    async def batches(self) -> AsyncIterator[list[Chunk]]:
        """Yields all that has come since it last did, so a reader that falls behind catches up in one write."""
        while self.unfinished or self._inbox:
            await self._news.wait()
            self._news.clear()
            if self.error:
                raise self.error
            batch, self._inbox = self._inbox, []
            yield batch

    def _measure(self, chunk: Chunk, now: float) -> None:
        if not self._first_token:
            self._metrics.first_token.observe(now - self._arrival)
        first = self._first_token.setdefault((chunk.prompt_index, chunk.sample_index), now)
        if chunk.completion:
            self._metrics.finished(chunk.completion, now - self._arrival, now - first)


class EngineThread:
    """Its methods are for the event loop, except those that say otherwise."""

    def __init__(self, engine: Engine, capacity: int, stuck_seconds: float) -> None:
        self.metrics = Metrics(engine)
        self._engine, self._capacity, self._stuck_seconds = engine, capacity, stuck_seconds
        self._generations: set[Generation] = set()
        self._outbox: list[tuple[Generation, Chunk]] = []
        self._work = threading.Event()
        self._step_began: float | None = None
        self._stopped = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._stopped = False
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopped = True
            self._work.set()
            thread.join(self._stuck_seconds)

    def check_health(self) -> None:
        try:
            self._engine.check_ranks()
        except RanksLost as error:
            raise _dead(error) from None
        if self._stopped:
            raise _dead()
        began = self._step_began
        if began is not None and (seconds := time.monotonic() - began) > self._stuck_seconds:
            raise ApiError(503, f"the engine has been in one step for {seconds:.0f} s", code="engine_stuck")

    @contextlib.contextmanager
    def reserve(self, sequences: int) -> Iterator[Generation]:
        """Holds places in the queue. Whatever is unfinished at the end of the block is cancelled."""
        self.check_health()
        if sequences > self._capacity:
            raise invalid("n", f"the request has {sequences} sequences, but the server takes {self._capacity} at most")
        if sequences + sum(other.unfinished for other in self._generations) > self._capacity:
            raise ApiError(429, "the queue is full", code="rate_limit_exceeded", headers={"Retry-After": "1"})
        generation = Generation(sequences, self.metrics)
        self._generations.add(generation)
        try:
            yield generation
        finally:
            self._generations.remove(generation)
            if generation.requests and generation.unfinished:
                self.metrics.ended.labels("cancelled").inc(generation.unfinished)
                self._engine.abandon(generation.requests)
                self._work.set()
            generation.requests = []  # they refer back to it, and a cycle would keep their memory

    def delivery_to(self, generation: Generation) -> Callable[[Chunk], None]:
        """For the engine to call during a step."""
        return lambda chunk: self._outbox.append((generation, chunk))

    def submit(self, generation: Generation, requests: list[Request]) -> None:
        if generation.error:
            raise generation.error
        generation.requests = requests
        self._engine.add(requests)
        self._work.set()

    def fail_all(self, error: ApiError) -> None:
        for generation in self._generations:
            generation.fail(error)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        """The thread itself. The engine confines a request's faults to it, so a step that raises is fatal."""
        try:
            while not self._stopped:
                if self._engine.idle:
                    self._work.wait()
                    self._work.clear()
                    continue
                self._step_began = time.monotonic()
                self._engine.step()
                self._step_began = None
                if self._outbox:
                    loop.call_soon_threadsafe(self._hand_out, self._outbox)
                    self._outbox = []
        except BaseException as error:
            self._stopped = True
            _log.exception("The engine has stopped")
            loop.call_soon_threadsafe(self.fail_all, _dead(error))

    def _hand_out(self, chunks: list[tuple[Generation, Chunk]]) -> None:
        now = time.monotonic()
        self.metrics.generated_tokens.inc(sum(len(chunk.token_ids) for _, chunk in chunks))
        for generation, chunk in chunks:
            if generation in self._generations:
                generation.receive(chunk, now)
