"""The JIT launcher of CPU kernels: specialisation, the compile cache, the thread pool, and traces of calls."""

from .kernel import Kernel, claim
from .nodes import claim_on, finish_claims, node_in_turn
from .trace import Trace

__all__ = ["Kernel", "Trace", "claim", "claim_on", "finish_claims", "node_in_turn"]
