"""The part of Numba that kernels need: numbers, tuples and ranges, and five of its passes.

The rest serves arrays, strings, closures and reference counts. A first run would wait for it to load, and for its
overloads to be tried on every `+`.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from numba.core import compiler, cpu, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.typing.context import BaseContext


class _Context(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

    def mangler(self, name: str, types: Any, *, abi_tags: Any = (), uid: int | None = None) -> str:
        """Numba's names spell out the arguments' types, and a record's runs to thousands of characters."""
        return f"{name}.{uid}"


typing_context = BaseContext()
target_context = _Context(typing_context)


class Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("kernel")
        for step in (
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(step)
        manager.finalize()
        return [manager]


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Holds Numba's lock, and puts off the garbage collector, which would walk all of torch's objects many times."""
    with global_compiler_lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
