"""Messages between pairs of ranks that do not work in step. Each is a JSON object, and any bytes beside it."""

import json
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch

IDLE_TIMEOUT = timedelta(days=3650)  # an idle rank waits for messages as long as the heartbeat goes on
_CLOSING_SECONDS = 2


class Letter(NamedTuple):
    fields: dict[str, Any]
    parts: Sequence[bytearray] = ()


def _tensor(content: bytearray) -> torch.Tensor:
    return torch.frombuffer(content, dtype=torch.uint8)


class Links:
    """Sending never waits. Each peer's letters are received in order, on a thread of its own."""

    def __init__(
        self,
        group: Any,
        peers: Collection[int],
        receive: Callable[[int, Letter], None],
        fail: Callable[[str | None], object],
    ) -> None:
        """`group` is a gloo group for this alone. A lost peer, or an error in `receive`, is reported to `fail`."""
        self._group = group
        self._receive = receive
        self._fail = fail
        self._outboxes: dict[int, queue.SimpleQueue[Letter | None]] = {peer: queue.SimpleQueue() for peer in peers}
        self._threads = [
            threading.Thread(target=self._guarded, args=(work, peer), name=f"rank-{peer}", daemon=True)
            for peer in peers
            for work in (self._send_to, self._receive_from)
        ]

    def open(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, peer: int, letter: Letter) -> None:
        self._outboxes[peer].put(letter)

    def _say_goodbye(self) -> None:
        for outbox in self._outboxes.values():
            outbox.put(None)

    def close(self) -> None:
        """Ends the links of all ranks, and waits a while for the threads. One that woke during exit would abort it."""
        self._say_goodbye()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())

    def _guarded(self, work: Callable[[int], None], peer: int) -> None:
        try:
            work(peer)
        except ConnectionError:
            self._fail(None)
        except BaseException as error:
            self._fail(f"a message of rank {peer} could not be handled: {error!r}")
            raise

    def _transfer(self, start: Callable[..., Any], tensor: torch.Tensor, peer: int) -> None:
        try:
            start([tensor], peer, 0).wait(IDLE_TIMEOUT)  # or gloo would keep to the timeout of its rendezvous
        except RuntimeError as error:
            raise ConnectionError from error

    def _send_to(self, peer: int) -> None:
        while letter := self._outboxes[peer].get():
            # NumPy's numbers may be among a request's settings.
            text = json.dumps([letter.fields, [*map(len, letter.parts)]], default=lambda number: number.item()).encode()
            self._transfer(self._group.send, torch.tensor([len(text)]), peer)
            for part in filter(None, (bytearray(text), *letter.parts)):
                self._transfer(self._group.send, _tensor(part), peer)
            del letter
        self._transfer(self._group.send, torch.tensor([0]), peer)

    def _take(self, size: int, peer: int) -> bytearray:
        if content := bytearray(size):
            self._transfer(self._group.recv, _tensor(content), peer)
        return content

    def _receive_from(self, peer: int) -> None:
        while True:
            self._transfer(self._group.recv, size := torch.zeros(1, dtype=torch.int64), peer)
            if not size:
                self._say_goodbye()
                return
            fields, sizes = json.loads(self._take(int(size), peer))
            self._receive(peer, Letter(fields, [self._take(size, peer) for size in sizes]))
