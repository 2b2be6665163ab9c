"""Small tables, which every rank holds whole."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ._batch import unique_keys
from ._checks import check_instance, flat_keys, integer
from ._eager import eager
from ._initializers import Initializer, Uniform
from ._key_index import KeyIndex
from ._module import TableModule, refuse_tracing
from ._shards import communicator_for
from ._store import initialize


class _Original(NamedTuple):
    """What a copy remembers of the table that it was copied from."""

    key_index: KeyIndex  # it goes on growing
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
        check_instance("initializer", initializer, Initializer, "Uniform()")
        self.capacity = integer("capacity", capacity)
        self.dim = integer("dim", dim)
        values = torch.empty(self.capacity + 1, self.dim, dtype=torch.float32, device="cpu")
        rows = np.arange(self.capacity + 1)
        initialize(values, self.dim, rows, rows, initializer)
        self.weight = torch.nn.Parameter(values)
        self._communicator = communicator_for(group)
        self._key_index = KeyIndex()

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        """Returns [..., dim] for `keys` [...], which are int64 or int32."""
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
            new = torch.from_numpy(unique_keys(flat[self._key_index.find(flat) < 0]).keys)
            if self._communicator:
                new = self._communicator.gather(
                    new, self._communicator.gather(torch.tensor([len(new)], device="cpu")).tolist()
                )
            self._key_index.find_or_add(unique_keys(new.numpy()).keys, limit=self.capacity - self._key_index.size)
        rows = torch.from_numpy(self._key_index.find(flat) % (self.capacity + 1))
        return rows.view(keys.shape).to(self.weight.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        self._follow_original()
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))  # type: ignore[no-untyped-call]
        twin._original = _Original(key_index=self._key_index, weight=self.weight.detach().clone())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        self._follow_original()
        return super().__getstate__() | {"_original": None}  # type: ignore[no-any-return, no-untyped-call]

    def _follow_original(self) -> None:
        """Takes the original's new keys if this copy is a moving average, whose weight changes without training."""
        if (original := self._original) is None:
            return
        keys = original.key_index.entries["key"]
        is_current = np.array_equal(keys, self._key_index.entries["key"])
        if (is_current and original.is_averaged) or torch.equal(self.weight, original.weight.to(self.weight)):
            return
        self._key_index.replace(keys.copy())
        self._original = original._replace(weight=self.weight.detach().clone(), is_averaged=True)

    def get_extra_state(self) -> torch.Tensor:
        """Returns the key of each row that has one."""
        self._follow_original()
        keys = torch.from_numpy(self._key_index.entries["key"].copy())
        _sources[keys] = self._key_index
        return keys

    def set_extra_state(self, state: torch.Tensor) -> None:
        keys = flat_keys("the mapping", state)
        if len(keys) > self.capacity or len(unique_keys(keys).keys) < len(keys):
            raise ValueError(f"the mapping must hold at most {self.capacity} keys that all differ")
        self._key_index.replace(keys)
        original = self._original
        if (source := _sources.get(state, self._key_index)) is not self._key_index:
            self._original = _Original(key_index=source, weight=self.weight.detach().clone())
        elif original and np.array_equal(keys, original.key_index.entries["key"][: len(keys)]):
            self._original = original._replace(weight=self.weight.detach().clone())
        else:
            self._original = None

    def extra_repr(self) -> str:
        return f"{self.capacity}, {self.dim}"
