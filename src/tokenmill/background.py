"""Runs work that its caller may give up on."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> concurrent.futures.Future[T]:
    """Runs `work` on a daemon thread. A pool's thread would hold up the end of the process."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tokenmill-background", daemon=True).start()
    return future
