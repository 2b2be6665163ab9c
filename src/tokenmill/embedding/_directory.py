"""Which keys a table knows, and what it remembers of each."""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..kernels.cpu.tables import index
from ..runtime.memory import large_zeros
from ._pool import Pool

_ENTRY = np.dtype([("key", "i8"), ("count", "i8"), ("step", "i8"), ("row", "i4"), ("flags", "i4")])
_FULLEST = 0.6  # share of the buckets
AT_ONCE = 1 << 18  # entries, when going through all


class Directory:
    """Until one is removed, entries are numbered in order of arrival."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self.replace(keys)

    def replace(self, keys: np.ndarray | None) -> None:
        """Forgets all entries, and adds `keys`."""
        self._pool = Pool(index.ENTRY_WORDS, np.int64)
        self._salt = secrets.randbits(63)
        self.size = 0
        self._rebuild(0)
        if keys is not None:
            self.find_or_add(keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same entries under the same numbers, and builds its own buckets at its first search."""
        return Directory, (), {"_pool": self._pool, "size": self.size, "_stale": True}

    @property
    def entries(self) -> np.ndarray:
        """Records, valid until a key is added."""
        return self._pool.array.view(_ENTRY)[: self._pool.used, 0]

    @property
    def _index(self) -> index.Index:
        return index.Index(self._buckets, len(self._buckets) - 1, self._salt, self._pool.tensor)

    @property
    def words(self) -> torch.Tensor:
        return self._pool.tensor

    def in_use(self, at_once: int = AT_ONCE) -> Iterator[np.ndarray]:
        """The numbers of all entries, some at a time."""
        for first in range(0, self._pool.used, at_once):
            yield first + np.flatnonzero(self.entries["flags"][first : first + at_once] & index.USED)

    def _rebuild(self, room: int) -> None:
        self._buckets = large_zeros((1 << max(int(room / _FULLEST).bit_length(), 10),), torch.int64)
        self._stale = True
        for numbers in self.in_use():
            self._link(numbers)
        self._stale = False

    def _link(self, numbers: np.ndarray) -> None:
        addition = index.Addition(self._index, len(numbers), torch.from_numpy(numbers))
        index.add_entries.launch(index.tasks_for(len(numbers)), addition)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's entry, or -1."""
        if self._stale:  # entries were removed, or a rebuild was interrupted
            self._rebuild(self.size)
        found = np.empty(len(keys), np.int64)
        search = index.Search(self._index, len(keys), torch.from_numpy(keys), torch.from_numpy(found))
        index.find_entries.launch(index.tasks_for(len(keys)), search)
        return found

    def find_or_add(self, keys: np.ndarray, step: int = 0, room: int | None = None) -> np.ndarray:
        """For keys that all differ. Only the first `room` new ones are added."""
        found = self.find(keys)
        missing = np.flatnonzero(found < 0)[:room]
        if len(missing):
            if self.size + len(missing) > _FULLEST * len(self._buckets):
                self._rebuild(self.size + len(missing))
            found[missing] = numbers = self._pool.take(len(missing))
            records = np.zeros(len(missing), _ENTRY)
            records["key"] = keys[missing]
            records["step"] = step
            records["row"], records["flags"] = index.NO_ROW, index.USED
            self._stale, self.size = True, self.size + len(missing)
            self._pool.array[numbers] = records.view(np.int64).reshape(-1, index.ENTRY_WORDS)
            self._link(numbers)
            self._stale = False
        return found

    def remove(self, numbers: np.ndarray) -> None:
        if len(numbers):
            self._stale, self.size = True, self.size - len(numbers)
            self.entries["flags"][numbers] = 0
            self._pool.release(numbers)
