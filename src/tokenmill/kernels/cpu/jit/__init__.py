"""The JIT launcher of CPU kernels: specialisation, the compile cache, the thread pool, and traces of calls."""

from .kernel import Kernel, claim
from .trace import Trace

__all__ = ["Kernel", "Trace", "claim"]
