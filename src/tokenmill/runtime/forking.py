"""Keeps a forked child from waiting for threads that it does not have.

The kernels' own threads and locks have their hooks where they are defined. These are for those of torch and Python.
"""

import ctypes
import functools
import os
import sys
import threading

import torch

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps settings such as the number of threads


def _renew_property_locks() -> None:
    """Replaces the locks of `cached_property`, which in Python 3.11 another thread may have held at the fork."""
    modules = [module for name, module in sys.modules.items() if name.startswith("tokenmill.")]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


def install_fork_hooks() -> None:
    # A child inherits the records of GNU OpenMP's pool but not its workers, so its first parallel torch call would
    # wait for ever. Once the pool is ended, both processes start a new one when they need it. A lookup through torch's
    # own library finds the copy of OpenMP that torch uses, if it uses any.
    if end_pool := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        os.register_at_fork(before=functools.partial(end_pool, _SOFT_PAUSE))
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_renew_property_locks)
