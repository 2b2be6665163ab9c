"""The target and the thread count of the launches that the calling thread makes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....host import usable_cores
from ..simd.target import Target, default_target


@dataclass(frozen=True)
class Settings:
    target: Target
    fixed_threads: int | None = None
    on_compile: Callable[[str], None] | None = None  # told the name of each kernel that the cache lacks

    @property
    def threads(self) -> int:
        return self.fixed_threads or min(torch.get_num_threads(), usable_cores())


_current: ContextVar[Settings | None] = ContextVar("settings", default=None)


@functools.cache
def _default() -> Settings:
    return Settings(default_target())


def settings() -> Settings:
    return _current.get() or _default()


@contextlib.contextmanager
def configured(**changes: Any) -> Iterator[None]:
    """Changes fields of `Settings` inside the block."""
    token = _current.set(replace(settings(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
