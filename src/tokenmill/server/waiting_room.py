"""Which requests the server takes on, and the threads that prepare them."""

import asyncio
import collections
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .errors import ApiError, invalid

T = TypeVar("T")

# Bodies from these sizes on are prepared one at a time, each class on a thread of its own. So however many large ones
# come, they take two threads and bounded memory, and a smaller one never waits for them.
_LARGE_BODIES = (512 << 10, 32 << 10)


class WaitingRoom:
    """Counts places: one for each sequence that could run at once. It is for the event loop alone.

    When all are taken, a client that holds few still gets more, from a reserve of as many again.
    """

    def __init__(self, max_sequences: int, max_queue: int) -> None:
        self._max_sequences = max_sequences
        self._capacity = max_sequences + max_queue
        self._held: collections.Counter[bytes] = collections.Counter()
        self._total = 0
        self._threads = ThreadPoolExecutor(2 * self._capacity, "request")  # they are started as they are needed
        self._lanes = {size: ThreadPoolExecutor(1, "large-request") for size in _LARGE_BODIES}
        self._turns: weakref.WeakValueDictionary[tuple[bytes, int], asyncio.Lock] = weakref.WeakValueDictionary()

    async def run(self, work: Callable[[], T], client: bytes, body_bytes: int) -> T:
        """Runs `work` on a thread. One of a client's large bodies at a time queues with those of other clients."""
        loop = asyncio.get_running_loop()
        size = next((size for size in _LARGE_BODIES if body_bytes >= size), None)
        if size is None:
            return await loop.run_in_executor(self._threads, work)
        async with self._turns.setdefault((client, size), asyncio.Lock()):
            return await loop.run_in_executor(self._lanes[size], work)

    def check_sequences(self, sequences: int) -> None:
        if sequences > self._capacity:
            raise invalid("n", f"the request has {sequences} sequences, but the server takes {self._capacity} at most")

    def grow(self, client: bytes, held: int, wanted: int) -> int:
        """Returns the places of a request that holds `held`, and now wants `wanted`. Raises 429 if there is no room."""
        more = max(min(wanted, self._max_sequences) - held, 0)
        holds_few = self._held[client] + more <= self._max_sequences
        if more and self._total + more > self._capacity * (1 + holds_few):
            raise ApiError(429, "the queue is full", code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._held[client] += more
        self._total += more
        return held + more

    def release(self, client: bytes, held: int) -> None:
        self._total -= held
        self._held[client] -= held
        if not self._held[client]:
            del self._held[client]
