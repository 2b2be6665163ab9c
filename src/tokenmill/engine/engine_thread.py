"""Steps an engine on a thread of its own, and carries its chunks to event loops, once a step."""

import asyncio
import collections
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable
from typing import TypeAlias

from .core import EngineCore
from .outputs import Chunk
from .parent_request import RequestGroup
from .request import Request

_Outbox: TypeAlias = "collections.deque[tuple[weakref.ref[Generation], Chunk]]"


def _post(outbox: _Outbox, generation: "weakref.ref[Generation]", chunk: Chunk) -> None:
    outbox.append((generation, chunk))


class EngineThread:
    """The thread starts with the first generation. Other threads may step the same engine meanwhile."""

    def __init__(self, engine: EngineCore, on_failure: Callable[[BaseException], None] = lambda error: None) -> None:
        self.engine = engine
        self.step_began: float | None = None  # on the monotonic clock, while a step runs
        self.failure: BaseException | None = None  # what a step raised, which ended the thread
        self.outbox: _Outbox = collections.deque()
        self.generations: set[Generation] = set()
        self._on_failure = on_failure
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()  # the garbage collector may call `stop` anywhere
        self._work = threading.Event()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def wake(self) -> None:
        self._work.set()

    def add(self, generation: "Generation") -> None:
        if os.getpid() != self._pid:  # a forked child has neither the thread nor the parent's event loops
            self._reset()
            self.generations.clear()
        with self._lock:
            if self._stopped:
                raise RuntimeError("the model has been closed")
            self.engine.add(generation.requests)
            self.generations.add(generation)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
                self._thread.start()
        self.wake()

    def stop(self, timeout: float | None = None) -> None:
        """Fails the generations in progress, and waits for the step in progress."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._stopped = True
            thread = self._thread
        self.wake()
        if thread and thread is not threading.current_thread():
            thread.join(timeout)

    def _run(self) -> None:
        """The engine confines a request's faults to that request, so a step that raises fails them all."""
        failure: BaseException = RuntimeError("the model has been closed")
        try:
            while not self._stopped:
                if self.engine.idle:
                    self._flush()  # another thread's step may have ended the last request
                    self._work.wait()
                    self._work.clear()
                    continue
                self.step_began = time.monotonic()
                self.engine.step()
                self.step_began = None
                self._flush()
        except BaseException as error:
            failure = error
            self.failure = error
            self._on_failure(error)
        with self._lock:
            self._thread = None
            self.step_began = None
            for generation in list(self.generations):
                with contextlib.suppress(RuntimeError):  # its loop has been closed
                    generation.loop.call_soon_threadsafe(generation.fail, failure)

    def _flush(self) -> None:
        by_loop = collections.defaultdict(list)
        for _ in range(len(self.outbox)):
            reference, chunk = self.outbox.popleft()
            if generation := reference():
                by_loop[generation.loop].append((generation, chunk))
        for loop, chunks in by_loop.items():
            with contextlib.suppress(RuntimeError):  # it has been closed
                loop.call_soon_threadsafe(self._hand_out, chunks)

    def _hand_out(self, chunks: "list[tuple[Generation, Chunk]]") -> None:
        for generation, chunk in chunks:
            if generation in self.generations:
                generation.receive(chunk)


class Generation:
    """The sequences of one call or HTTP request. It belongs to the event loop on which it is made."""

    def __init__(self, thread: EngineThread, client: Hashable = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.group = RequestGroup(functools.partial(_post, thread.outbox, weakref.ref(self)), client)
        self.requests: list[Request] = []
        self.num_unfinished = 0
        self.closed = False  # other threads read this, to drop work that nobody is waiting for
        self._thread = thread
        self._error: BaseException | None = None
        self._inbox: list[Chunk] = []
        self._news = asyncio.Event()

    def submit(self, requests: list[Request]) -> None:
        """Starts requests that were made for `group`."""
        self.requests = requests
        self.num_unfinished = len(requests)
        self._thread.add(self)

    def close(self) -> None:
        """Cancels whatever is unfinished. Its pages are free by the end of the step in progress."""
        self.closed = True
        self._thread.generations.discard(self)
        if self.num_unfinished:
            self._thread.engine.abandon(self.requests)
            self._thread.wake()

    def receive(self, chunk: Chunk) -> None:
        if chunk._error:
            self.fail(chunk._error)
            return
        self.num_unfinished -= chunk.completion is not None
        self._inbox.append(chunk)
        self._news.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._news.set()

    async def batches(self) -> AsyncIterator[list[Chunk]]:
        """Yields all that has come since it last did. The engine pauses the request while too much of it is unread."""
        while self.num_unfinished or self._inbox:
            await self._news.wait()
            self._news.clear()
            if self._error:
                raise self._error
            batch = self._inbox
            self._inbox = []
            yield batch
            self.group.read += len(batch)
            self._thread.wake()
