"""Kernels for each backend. `tokenmill.ops` checks arguments before it calls any of them."""

import functools
import importlib
from types import ModuleType


@functools.cache
def triton_kernels() -> ModuleType:
    try:
        return importlib.import_module(".triton", __package__)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError("a GPU needs Triton 3.6 or later; install tokenmill with its extra [gpu]") from None
