"""The server's life: bind, get ready, serve, drain."""

import asyncio
import gc
import math
import signal
import socket
import sys

import uvicorn

from ..engine.setup import Loaded
from .app import create_app
from .engine_thread import EngineThread
from .errors import ApiError
from .settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so none is closed just as it is reused
_FAREWELL_SECONDS = 2  # to tell the requests that outlast the drain


def bind(host: str, port: int) -> socket.socket:
    """Takes the address, but refuses connections until `run` is ready for them."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if the protocol is named
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


class _DrainingServer(uvicorn.Server):
    """Uvicorn waits for requests in progress, then cuts them off. This ends them with a readable error."""

    def __init__(self, config: uvicorn.Config, engine: EngineThread, drain_seconds: float) -> None:
        super().__init__(config)
        self._engine, self._drain_seconds = engine, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = ApiError(503, "the server is shutting down", code="shutting_down")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._engine.fail_all, error)
        await super().shutdown(sockets)


def run(loaded: Loaded, settings: Settings, listener: socket.socket) -> None:
    """Serves until SIGTERM or SIGINT."""
    loaded.engine.compile_all()
    engine = EngineThread(loaded.engine, settings.capacity, settings.stuck_seconds)
    config = uvicorn.Config(
        create_app(loaded, settings, engine),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + _FAREWELL_SECONDS,
    )
    server = _DrainingServer(config, engine, settings.drain_seconds)
    # Uvicorn raises the signal again after the drain. With a handler in place, that is a clean exit.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    gc.freeze()  # or each full collection walks all of torch and Numba, and every stream stutters

    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    print(f"Serving {settings.model_name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
    server.run([listener])
