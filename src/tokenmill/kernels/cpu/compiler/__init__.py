"""Compiles a kernel's Python source to an object file. It is imported only when the compile cache misses.

Numba types and lowers each routine to LLVM IR, and stops there. We link a kernel's routines and generate code once,
for any target, so nothing depends on Numba's own JIT engine or its pickled cache.
"""

from .link import assembly, object_code

__all__ = ["assembly", "object_code"]
