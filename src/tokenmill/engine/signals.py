"""Keeps Ctrl-C, and other signals whose handlers may raise, from landing in the middle of bookkeeping."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


class DeferredSignals:
    """A block at whose end the handlers of the signals that came during it are called."""

    def __init__(self) -> None:
        self._interruptible = False
        self._deferring = False
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Python runs handlers on no other
            try:
                for number in _SIGNALS:
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        signal.signal(number, self._receive)
                self._deferring = True
            except BaseException:
                self._restore()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        finally:
            self._deferring = False  # so a handler that could not be put back still passes signals on
            for number in self._pending:
                self._handlers[number](number, None)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """An inner block, in which a signal that comes a second time is handled at once."""
        try:
            self._interruptible = True
            yield
        finally:
            self._interruptible = False

    def _restore(self) -> None:
        for number, handler in reversed(self._handlers.items()):
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number in self._pending and self._interruptible:
            self._interruptible = False
            self._pending.remove(number)
        elif self._deferring:
            self._pending += [number] * (number not in self._pending)
            return
        self._handlers[number](number, frame)
