"""Small tables, which every rank holds whole."""

from typing import Any

import numpy as np
import torch

from ..parallel import Link
from ._batch import distinct
from ._checks import flat_keys, integer, of_kind
from ._directory import Directory
from ._initializers import Initializer, Uniform
from ._store import initialize


class MappedEmbedding(torch.nn.Module):
    """An ordinary parameter `weight` [capacity + 1, dim], for the model's optimiser, that any int64 keys can address.

    In `train()` mode, keys take rows in order of first appearance. Keys without one share the last. The mapping is part
    of the `state_dict`.

    group: a `torch.distributed` process group that takes CPU tensors. In training, its ranks must then make the same
        lookups, and their keys are mapped together in order of rank, so that all have the same mapping.
    """

    def __init__(self, capacity: int, dim: int, *, initializer: Initializer = Uniform(), group: Any = None) -> None:  # noqa: B008
        super().__init__()
        of_kind("initializer", initializer, Initializer, "Uniform()")
        self.capacity, self.dim = integer("capacity", capacity), integer("dim", dim)
        values = torch.empty(self.capacity + 1, self.dim, dtype=torch.float32, device="cpu")
        rows = np.arange(self.capacity + 1)
        initialize(values, self.dim, rows, rows, initializer)
        self.weight = torch.nn.Parameter(values)
        self._group, self._link = group, None if group is None else Link.over("group", group)
        self._directory = Directory()

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        """[..., dim] for `keys` [...], which are int64 or int32."""
        flat = flat_keys("keys", keys)
        if self.training:
            new = torch.from_numpy(distinct(flat[self._directory.find(flat) < 0]).keys)
            if self._link:
                new = self._link.gather(new, self._link.gather(torch.tensor([len(new)], device="cpu")).tolist())
            self._directory.find_or_add(distinct(new.numpy()).keys, room=self.capacity - self._directory.size)
        rows = torch.from_numpy(self._directory.find(flat) % (self.capacity + 1))
        return torch.nn.functional.embedding(rows.view(keys.shape).to(self.weight.device), self.weight)

    def get_extra_state(self) -> torch.Tensor:
        """The key of each row that has one."""
        return torch.from_numpy(self._directory.entries["key"].copy())

    def set_extra_state(self, state: torch.Tensor) -> None:
        keys = flat_keys("the mapping", state)
        if len(keys) > self.capacity or len(distinct(keys).keys) < len(keys):
            raise ValueError(f"the mapping must hold at most {self.capacity} keys that all differ")
        self._directory = Directory(keys)

    def extra_repr(self) -> str:
        return f"{self.capacity}, {self.dim}"
