"""Steps the engine on a thread of its own, and carries its chunks to the event loop, once a step."""

import asyncio
import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Iterator

from ..engine import Chunk
from ..engine.engine import Engine
from ..engine.request import Request, RequestGroup
from ..parallel import RanksLost
from .errors import ApiError, invalid
from .metrics import Metrics

_log = logging.getLogger(__name__)


def _dead(cause: BaseException | None = None) -> ApiError:
    return ApiError(503, str(cause) if isinstance(cause, RanksLost) else "the engine has stopped", code="engine_dead")


_Outbox = list[tuple["weakref.ref[Generation]", Chunk]]


def _post(outbox: _Outbox, generation: "weakref.ref[Generation]", chunk: Chunk) -> None:
    outbox.append((generation, chunk))


class Generation:
    """The sequences of one HTTP request, as the event loop sees them."""

    def __init__(self, client: Hashable, outbox: _Outbox, wake_engine: Callable[[], None], metrics: Metrics) -> None:
        self.group = RequestGroup(functools.partial(_post, outbox, weakref.ref(self)), client)
        self.unfinished = 0
        self.requests: list[Request] = []
        self._error: ApiError | None = None
        self._wake_engine = wake_engine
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
        self._error = self._error or error
        self._news.set()

    async def batches(self) -> AsyncIterator[list[Chunk]]:
        """Yields all that has come since it last did. The engine pauses the request while too much of it is unread."""
        while self.unfinished or self._inbox:
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
            batch = self._inbox
            self._inbox = []
            yield batch
            self.group.read += len(batch)
            self._wake_engine()

    def _measure(self, chunk: Chunk, now: float) -> None:
        if not self._first_token:
            self._metrics.first_token.observe(now - self._arrival)
        first = self._first_token.setdefault((chunk.prompt_index, chunk.sample_index), now)
        if chunk.completion:
            self._metrics.finished(chunk.completion, now - self._arrival, now - first)


class EngineThread:
    """Its methods are for the event loop, except those that say otherwise."""

    def __init__(self, engine: Engine, stuck_seconds: float) -> None:
        self.metrics = Metrics(engine)
        self._engine = engine
        self._stuck_seconds = stuck_seconds
        self._generations: set[Generation] = set()
        self._outbox: _Outbox = []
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
    def generation(self, client: Hashable) -> Iterator[Generation]:
        """Whatever is unfinished at the end of the block is cancelled."""
        generation = Generation(client, self._outbox, self._work.set, self.metrics)
        self._generations.add(generation)
        try:
            yield generation
        finally:
            self._generations.remove(generation)
            if generation.unfinished:
                self.metrics.ended.labels("cancelled").inc(generation.unfinished)
                self._engine.abandon(generation.requests)
                self._work.set()

    def submit(self, generation: Generation, requests: list[Request]) -> None:
        generation.requests = requests
        generation.unfinished = len(requests)
        self._engine.add(requests)
        self._work.set()

    def _fail_all(self, error: ApiError) -> None:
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
                    loop.call_soon_threadsafe(self._hand_out, list(self._outbox))
                    self._outbox.clear()
        except BaseException as error:
            self._stopped = True
            _log.exception("The engine has stopped")
            loop.call_soon_threadsafe(self._fail_all, _dead(error))

    def _hand_out(self, chunks: _Outbox) -> None:
        now = time.monotonic()
        self.metrics.generated_tokens.inc(sum(len(chunk.token_ids) for _, chunk in chunks))
        for reference, chunk in chunks:
            if (generation := reference()) and generation in self._generations:
                generation.receive(chunk, now)
