"""The target and the thread count of the launches that the calling thread makes."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..host import usable_cores
from .devices import setting
from .isa import Target, default_target

MAX_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    target: Target
    fixed_threads: int | None = None
    on_compile: Callable[[str], None] | None = None  # told the name of each kernel that the cache lacks

    def __post_init__(self) -> None:
        count = self.fixed_threads
        if count is not None and not (type(count) is int and 1 <= count <= MAX_THREADS):
            raise ValueError(f"threads must be an integer from 1 to {MAX_THREADS}, not {count!r}")

    @property
    def threads(self) -> int:
        return self.fixed_threads or min(torch.get_num_threads(), usable_cores(), MAX_THREADS)


_current: ContextVar[Settings | None] = ContextVar("settings", default=None)


@functools.cache
def _default() -> Settings:
    return Settings(default_target())


def settings() -> Settings:
    return _current.get() or _default()


def configured(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Changes fields of `Settings` inside the block."""
    return setting(_current, replace(settings(), **changes))
