"""Small tables, which every rank holds whole."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ._batch import distinct
from ._checks import flat_keys, integer, of_kind
from ._directory import Directory
from ._eager import eager
from ._initializers import Initializer, Uniform
from ._module import TableModule, refuse_tracing
from ._shards import link_over
from ._store import initialize


class _Original(NamedTuple):
    """What a copy remembers of the table that it was copied from."""

    directory: Directory  # it goes on growing
    weight: torch.Tensor  # as it was at the time
    is_averaged: bool = False  # the copy's weight has changed without training


# The table that each mapping in a `state_dict` came from, so that loading one makes a copy just as `deepcopy` does.
_sources = WeakTensorKeyDictionary()


class MappedEmbedding(TableModule):
    """An ordinary parameter `weight` [capacity + 1, dim], for the model's optimiser, that any int64 keys can address.

    In `train()` mode, unless `weight` is frozen, keys take rows in order of first appearance. Keys without one share
    the last. The mapping is part of the `state_dict`.

    group: a `torch.distributed` process group that takes CPU tensors. In training, its ranks must then make the same
        lookups, and their keys are mapped together in order of rank, so that all have the same mapping.
    """

    _original: _Original | None = None

    def __init__(self, capacity: int, dim: int, *, initializer: Initializer = Uniform(), group: Any = None) -> None:  # noqa: B008
        super().__init__()
        of_kind("initializer", initializer, Initializer, "Uniform()")
        self.capacity = integer("capacity", capacity)
        self.dim = integer("dim", dim)
        values = torch.empty(self.capacity + 1, self.dim, dtype=torch.float32, device="cpu")
        rows = np.arange(self.capacity + 1)
        initialize(values, self.dim, rows, rows, initializer)
        self.weight = torch.nn.Parameter(values)
        self._link = link_over(group)
        self._directory = Directory()

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        """[..., dim] for `keys` [...], which are int64 or int32."""
        return torch.nn.functional.embedding(self._rows(keys), self.weight)

    @eager
    def _rows(self, keys: torch.Tensor) -> torch.Tensor:
        refuse_tracing()
        flat = flat_keys("keys", keys)
        self._follow_original()
        # `update_bn` and teachers run an average in train() mode, where its own keys would take the original's rows.
        only_reads = self._original is not None and self._original.is_averaged and not torch.is_grad_enabled()
        if self.training and self.weight.requires_grad and not only_reads:
            self._check_processes(self.weight)
            self._original = None  # it learns by itself from here on
            new = torch.from_numpy(distinct(flat[self._directory.find(flat) < 0]).keys)
            if self._link:
                new = self._link.gather(new, self._link.gather(torch.tensor([len(new)], device="cpu")).tolist())
            self._directory.find_or_add(distinct(new.numpy()).keys, room=self.capacity - self._directory.size)
        rows = torch.from_numpy(self._directory.find(flat) % (self.capacity + 1))
        return rows.view(keys.shape).to(self.weight.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        self._follow_original()
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        twin._original = _Original(self._directory, self.weight.detach().clone())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self._follow_original()
        return super().__getstate__() | {"_original": None}  # type: ignore[no-any-return, no-untyped-call]

    def _follow_original(self) -> None:
        """A copy whose weight changes without training is a moving average, and needs the keys that came since."""
        if (original := self._original) is None:
            return
        keys = original.directory.entries["key"]
        is_current = np.array_equal(keys, self._directory.entries["key"])
        if (is_current and original.is_averaged) or torch.equal(self.weight, original.weight.to(self.weight)):
            return
        self._directory.replace(keys.copy())
        self._original = original._replace(weight=self.weight.detach().clone(), is_averaged=True)

    def get_extra_state(self) -> torch.Tensor:
        """Returns the key of each row that has one."""
        self._follow_original()
        keys = torch.from_numpy(self._directory.entries["key"].copy())
        _sources[keys] = self._directory
        return keys

    def set_extra_state(self, state: torch.Tensor) -> None:
        keys = flat_keys("the mapping", state)
        if len(keys) > self.capacity or len(distinct(keys).keys) < len(keys):
            raise ValueError(f"the mapping must hold at most {self.capacity} keys that all differ")
        self._directory.replace(keys)
        original = self._original
        if (source := _sources.get(state, self._directory)) is not self._directory:
            self._original = _Original(directory=source, weight=self.weight.detach().clone())
        elif original and np.array_equal(keys, original.directory.entries["key"][: len(keys)]):
            self._original = original._replace(weight=self.weight.detach().clone())
        else:
            self._original = None

    def extra_repr(self) -> str:
        return f"{self.capacity}, {self.dim}"
