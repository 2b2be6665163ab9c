"""Launching kernels: specialisation, the compile cache, the thread team, and traces of repeated calls."""

from .kernel import Kernel, claim
from .trace import Trace

__all__ = ["Kernel", "Trace", "claim"]
