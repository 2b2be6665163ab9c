"""Chooses the backend whose kernels serve a device."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

import torch

T = TypeVar("T")

forced: ContextVar[str | None] = ContextVar("backend", default=None)  # the backend for every device
trusted: ContextVar[bool] = ContextVar("trusted", default=False)  # the caller answers for the indices in its tensors
rehearsing: ContextVar[bool] = ContextVar("rehearsing", default=False)  # results do not matter, only what is compiled
_BY_DEVICE = {"cpu": "cpu", "cuda": "triton"}


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def backend_for(device: torch.device) -> str:
    """Returns the name of the package in `kernels` that serves `device`."""
    return forced.get() or _BY_DEVICE.get(device.type, "reference")


def is_gpu(device: torch.device) -> bool:
    """Whether `device` is a GPU, or the CPU while Triton's interpreter stands in for one."""
    return device.type == "cuda" or forced.get() == "triton"


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` current inside the block, since Triton launches on the current GPU wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def wait_for(device: torch.device) -> None:
    """Synchronises this thread's stream. Waiting for the whole GPU would spoil a capture on another thread."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
