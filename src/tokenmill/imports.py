"""Imports torch and the engine without the garbage collector, which would spend a sixth of that time in vain."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_FROZEN_BY_PYTHON = 2000  # Python 3.12 freezes some hundreds of objects by itself


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Surrounds the first import of `module`, and then moves all objects to the collector's oldest generation.

    A program that has turned the collector off, or has frozen its objects, is left alone.
    """
    if module in sys.modules or not gc.isenabled() or gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, without a look at any object
        gc.enable()
