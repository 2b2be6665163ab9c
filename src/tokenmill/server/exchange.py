"""The life of a POST request, whatever its route: its place in the queue, its body, its answer, and its early end."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .. import limits
from ..chat import InvalidChat
from .access_log import tally_of
from .errors import ApiError, hung_up, invalid
from .guards import client_of
from .json_text import json_pieces
from .metrics import Metrics
from .waiting_room import WaitingRoom
from .wire import WireFormat

T = TypeVar("T")

_WRITE_CHARACTERS = 16 << 10  # formatting so many takes about a millisecond, and then others have the event loop
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class Exchanges:
    """The exchanges that are in progress, and what they share."""

    def __init__(self, room: WaitingRoom, max_body_bytes: int, metrics: Metrics) -> None:
        self.room = room
        self.max_body_bytes = max_body_bytes
        self.metrics = metrics
        self.open: set[Exchange] = set()

    def fail_all(self, error: ApiError) -> None:
        for exchange in self.open:
            exchange.fail(error)


class Exchange(Response):
    """Runs a handler, and cancels it wherever it is waiting if the client hangs up or the server ends the request."""

    def __init__(
        self, exchanges: Exchanges, wire: WireFormat, handler: Callable[["Exchange"], Awaitable[None]]
    ) -> None:
        super().__init__()
        self.client = b""
        self.arrival = 0.0  # of the whole body, on the monotonic clock
        self._ended = False
        self._wire = wire
        self._is_streaming = False
        self._all = exchanges
        self._handler = handler
        self._places = 0
        self._body_bytes = 0
        self._error: ApiError | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.client = client_of(scope)
        self.tally = tally_of(scope)
        self._declared_bytes = int(Headers(scope=scope).get("content-length", 0))
        self._receive = receive
        self._send = send
        try:
            await self._run_handler()
        except ApiError as error:
            self._all.metrics.errors.labels(error.status).inc()
            self.tally.status = error.status
            if not self._has_started:
                await self._wire.error_response(error)(scope, receive, send)
            elif self._is_streaming:  # a plain answer that has begun can only be broken off
                await self.send_events([self._wire.error_body(error)], last=True)

    async def _run_handler(self) -> None:
        try:
            async with asyncio.timeout(None) as self._cancellation:
                self._all.open.add(self)
                await self._handler(self)
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._ended = True
            self._all.open.discard(self)
            self._all.room.release(self.client, self._places)
            if self._watcher:
                self._watcher.cancel()

    def fail(self, error: ApiError) -> None:
        if not self._ended and self._error is None:
            self._error = error
            self._cancellation.reschedule(0)

    def take_places(self, sequences: int) -> None:
        self._all.room.check_sequences(sequences)
        self._places = self._all.room.grow(self.client, self._places, sequences)

    async def read_body(self) -> bytes:
        parts: list[bytes] = []
        more = True
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while more:
                    self._make_room_for_body()
                    message = await self._receive()
                    if message["type"] == "http.disconnect":
                        raise hung_up()
                    parts.append(message.get("body", b""))
                    self._body_bytes += len(parts[-1])
                    more = message.get("more_body", False)
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {limits.BODY_SECONDS} s", code="timeout") from None
        self._make_room_for_body()
        self.arrival = time.monotonic()
        self._watcher = asyncio.create_task(self._watch_for_hangup())
        return b"".join(parts)

    def _make_room_for_body(self) -> None:
        most = self._all.max_body_bytes
        if max(self._body_bytes, self._declared_bytes) > most:
            raise ApiError(413, f"the body is larger than {most} bytes", code="request_too_large")
        self.count_as_body(0)

    def count_as_body(self, size: int) -> None:
        """Takes places in the queue, and a place among large bodies, for stored bytes that the request draws on."""
        self._body_bytes += size
        wanted = 1 + self._body_bytes // limits.BODY_BYTES_PER_PLACE
        self._places = self._all.room.grow(self.client, self._places, wanted)

    async def _watch_for_hangup(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.fail(hung_up())

    async def compute(self, work: Callable[[], T], *, waits: bool = False) -> T:
        """Runs `work` on a thread, among bodies of like size. Work that mostly `waits` has a thread to itself."""
        size = 0 if waits else self._body_bytes
        return await self._all.room.run(lambda: _blaming_the_request(work), self.client, size)

    async def send_json(self, value: Any) -> None:
        await self._write_pieces(json_pieces(value), last=True)

    async def start_stream(self) -> None:
        self._is_streaming = True
        await self._start([(b"content-type", self._wire.stream_content_type.encode()), *_STREAM_HEADERS])

    async def send_events(self, events: Iterable[Any], *, last: bool = False) -> None:
        def pieces() -> Iterable[str]:
            for event in events:
                yield from self._wire.frame_event(event)
            yield self._wire.end_of_stream * last

        await self._write_pieces(pieces(), last=last)

    async def _start(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self._has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})

    async def _write_pieces(self, pieces: Iterable[str], *, last: bool) -> None:
        held: list[str] = []
        characters = 0
        for piece in pieces:
            held.append(piece)
            characters += len(piece)
            if characters >= _WRITE_CHARACTERS:
                await self._write("".join(held), last=False)
                await asyncio.sleep(0)
                held.clear()
                characters = 0
        if characters or last:
            await self._write("".join(held), last=last)

    async def _write(self, text: str, *, last: bool) -> None:
        """Waits while the client is not reading."""
        body = text.encode()
        if not self._has_started:
            await self._start([*_JSON_HEADERS, *[(b"content-length", b"%d" % len(body))] * last])
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _blaming_the_request(work: Callable[[], T]) -> T:
    """The engine and the tokenizer refuse bad input with TypeError and ValueError."""
    try:
        return work()
    except limits.PromptTooLong:
        raise  # for the route, which knows the field
    except InvalidChat as error:
        raise invalid(error.field, str(error)) from None
    except (TypeError, ValueError) as error:
        raise invalid(None, str(error)) from None
