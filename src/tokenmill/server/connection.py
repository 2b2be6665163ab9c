"""Bounds on a connection, of which uvicorn has none: how many, how long without a request, and how long unread."""

import asyncio
import collections
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from .. import limits


class BoundedConnection(H11Protocol):
    _open: ClassVar[collections.Counter[str]] = collections.Counter()  # by address

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._address = ""
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._address = self.client[0] if self.client else ""
        self._open[self._address] += 1
        if self._open[self._address] > limits.CONNECTIONS:
            transport.abort()
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open[self._address] -= 1
        if not self._open[self._address]:
            del self._open[self._address]
        for name in list(self._timers):
            self._cancel(name)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._await_request()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start("unread", limits.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        self._cancel("unread")
        super().resume_writing()

    def _await_request(self) -> None:
        self._start("request", limits.HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()  # which waits for what is still to be sent
            self._start("request", limits.UNREAD_SECONDS, self.transport.abort)

    def _start(self, name: str, seconds: float, action: Any) -> None:
        self._cancel(name)
        self._timers[name] = self.loop.call_later(seconds, action)

    def _cancel(self, name: str) -> None:
        if timer := self._timers.pop(name, None):
            timer.cancel()
