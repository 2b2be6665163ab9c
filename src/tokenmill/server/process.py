"""The server's life: bind, get ready, serve, drain."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import math
import resource
import signal
import socket
import sys
from collections.abc import Sequence

import uvicorn

from .. import limits
from .app import create_app
from .connection import BoundedConnection
from .errors import ApiError
from .exchange import Exchanges
from .model_pool import Offer
from .service import Service
from .settings import Settings

_FAREWELL_SECONDS = 2  # to tell the requests that outlast the drain
# A step takes the GIL back after each of its kernels, and by default waits 5 ms each time for a thread that parses.
_SWITCH_SECONDS = 0.0002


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

    def __init__(self, config: uvicorn.Config, exchanges: Exchanges, drain_seconds: float) -> None:
        super().__init__(config)
        self._exchanges = exchanges
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = ApiError(503, "the server is shutting down", code="shutting_down")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._exchanges.fail_all, error)
        await super().shutdown(sockets)


def _allow_many_files() -> None:
    """The usual soft limit of 1024 is below the queue's size, and each connection and each constraint takes one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has a lower ceiling than the one that it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _log_to_stderr(level: str) -> None:
    log = logging.getLogger("tokenmill")
    log.setLevel(level.upper())
    log.addHandler(logging.StreamHandler())


def run(offers: Sequence[Offer], settings: Settings, listener: socket.socket) -> None:
    """Loads the first model, and serves until SIGTERM or SIGINT."""
    _log_to_stderr(settings.log_level)
    service = Service.start(offers, settings)
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        create_app(service, settings, loopback=ipaddress.ip_address(host).is_loopback),
        http=BoundedConnection,
        h11_max_incomplete_event_size=limits.HEADER_BYTES,
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=limits.HEADER_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + _FAREWELL_SECONDS,
    )
    server = _DrainingServer(config, service.exchanges, settings.drain_seconds)
    # Uvicorn raises the signal again after the drain. With a handler in place, that is a clean exit.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    gc.freeze()  # or each full collection walks all of torch and Numba, and every stream stutters
    sys.setswitchinterval(_SWITCH_SECONDS)
    _allow_many_files()

    listener.listen(config.backlog)
    host = f"[{host}]" if ":" in host else host
    print(f"Serving {', '.join(service.models.choices)} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
    server.run([listener])
