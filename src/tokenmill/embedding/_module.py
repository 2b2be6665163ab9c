"""What both kinds of table have in common, which is mostly how they live in several processes."""

import functools
import os
import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from ..parallel import Communicator
from ._eager import eager


class TableModule(torch.nn.Module):
    _communicator: Communicator | None
    _process: int | None = None  # that made it

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()

    def _reducer(self) -> DistributedDataParallel | None:
        """Returns the wrapper that reduces this table's gradient, if there is one."""
        if self not in _wrappers:
            return None
        reference, parameter = _wrappers[self]
        wrapper = reference()
        return wrapper if wrapper is not None and parameter not in wrapper.parameters_to_ignore else None

    def _check_processes(self, parameter: torch.Tensor) -> None:
        """Refuses to train a separate table in each process of what is meant to be one model."""
        kind = type(self).__name__
        if parameter.is_cpu and parameter.is_shared() and self._process != os.getpid():
            raise RuntimeError(f"shared memory does not hold the keys of a {kind}; give the table a process group")
        if (wrapper := self._reducer()) is None:
            return
        if wrapper.process_group.size() > (self._communicator.ranks if self._communicator else 1):
            raise RuntimeError(
                f"under DistributedDataParallel, each rank's {kind} would learn by itself. Give it "
                "the ranks' group, such as group=torch.distributed.group.WORLD, or a gloo group beside NCCL"
            )
        if self._communicator and wrapper._join_config.enable and not wrapper._join_config.throw_on_early_termination:
            raise RuntimeError(f"a {kind} needs all ranks in each lookup, so join needs throw_on_early_termination")

    def _join_pass(self) -> None:
        """Runs at the start of a backward pass in which the wrapper may read the gradient of an unused table."""


def refuse_tracing() -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError("torch.jit.trace would record a table's lookup as a constant; torch.compile works")


_wrappers = weakref.WeakKeyDictionary[TableModule, tuple[weakref.ref[DistributedDataParallel], str]]()


@eager
def _after_forward(tables: list[TableModule], wrapper: DistributedDataParallel, inputs: Any, outputs: Any) -> None:
    if not (wrapper.find_unused_parameters or wrapper.static_graph):
        return

    def join(gradient: torch.Tensor) -> None:
        for table in tables:
            table._join_pass()

    for output in _find_tensors(outputs):
        if output.grad_fn is not None:
            output.register_hook(join)


def _note_wrapper(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    tables = []
    for path, table in child.named_modules():
        if isinstance(table, TableModule):
            _wrappers[table] = weakref.ref(parent), next(table.named_parameters(path))[0]
            tables.append(table)
    if tables:
        parent.register_forward_hook(functools.partial(_after_forward, tables))


torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)
