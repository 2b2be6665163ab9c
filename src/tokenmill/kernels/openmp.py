"""Keeps PyTorch's thread pool usable in a forked child.

GNU OpenMP gives each thread a pool of workers. A forked child inherits the pool's records but not its workers, so its
first parallel torch call waits for ever. Ending the pool before the fork lets both processes start a new one.
"""

import ctypes
import functools
import os

import torch

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps settings such as the number of threads


def release_threads_at_fork() -> None:
    """Does nothing if torch is built without OpenMP 5."""
    # A lookup through torch's own library finds the copy of OpenMP that torch uses.
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=functools.partial(pause, _SOFT_PAUSE))
