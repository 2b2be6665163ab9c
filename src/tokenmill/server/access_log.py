"""A line on stderr for each request, with its tokens and times. No line holds any text of a client's or a model's."""

import contextlib
import datetime
import json
import os
import queue
import threading
import time
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KEY = "tokenmill.tally"
_QUIET_ROUTES = ("/health", "/v1/health", "/metrics", "/page/{name:path}")  # probes would drown the rest
_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
_MOST_UNWRITTEN = 4096  # lines
_STDERR = 2


@dataclass
class Tally:
    """What a request's line says. Times are on the monotonic clock."""

    began: float = field(default_factory=time.monotonic)
    status: int = 0
    model: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token: float | None = None


def tally_of(scope: Scope) -> Tally:
    return scope.setdefault(_KEY, Tally())  # type: ignore[no-any-return]


def _line(method: str, route: str, tally: Tally) -> str:
    now = time.monotonic()
    words = [datetime.datetime.now().isoformat(timespec="seconds"), method, route, str(tally.status or 500)]
    if tally.model is not None:
        words.append(f"model={json.dumps(tally.model)}")
    if tally.prompt_tokens:
        words.append(f"prompt={tally.prompt_tokens} cached={tally.cached_tokens} output={tally.output_tokens}")
    if tally.first_token is not None and tally.output_tokens:
        words.append(f"first={tally.first_token - tally.began:.3f}s")
    return " ".join([*words, f"total={now - tally.began:.3f}s\n"])


class AccessLog:
    """A thread writes the lines, and drops them if stderr is a pipe that nobody reads. The server never waits."""

    def __init__(self, app: ASGIApp, logs_probes: bool) -> None:
        self._app = app
        self._logs_probes = logs_probes
        self._lines: queue.Queue[str] = queue.Queue(_MOST_UNWRITTEN)
        threading.Thread(target=self._write, name="access-log", daemon=True).start()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # stderr is closed
            while True:
                os.write(_STDERR, self._lines.get().encode())  # which takes no lock that the exit would wait for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        tally = tally_of(scope)

        async def noting_status(message: Message) -> None:
            tally.status = tally.status or message.get("status", 0)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "-")  # its pattern, since the path itself is the client's text
            if self._logs_probes or route not in _QUIET_ROUTES:
                with contextlib.suppress(queue.Full):
                    self._lines.put_nowait(_line(scope["method"] if scope["method"] in _METHODS else "-", route, tally))
