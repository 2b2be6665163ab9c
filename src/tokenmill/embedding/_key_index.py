"""The hash index from a table's keys to their entries, which hold each key's row, count and last step."""

import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..kernels.cpu.tables import index
from ..runtime.memory import large_zeros
from ._pool import RowPool

_ENTRY = np.dtype([("key", "i8"), ("count", "i8"), ("step", "i8"), ("row", "i4"), ("flags", "i4")])
_MAX_LOAD_FACTOR = 0.6
CHUNK_ENTRIES = 1 << 18  # entries, when going through all


class KeyIndex:
    """An open-addressing hash table. Until one is removed, entries are numbered in order of arrival."""

    def __init__(self, keys: np.ndarray | None = None) -> None:
        self.replace(keys)

    def replace(self, keys: np.ndarray | None) -> None:
        """Forgets all entries, and adds `keys`."""
        self._pool = RowPool(index.ENTRY_WORDS, np.int64)
        self._salt = secrets.randbits(63)
        self.size = 0
        self._rebuild(0)
        if keys is not None:
            self.find_or_add(keys)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same entries under the same numbers, and builds its own buckets at its first search."""
        return KeyIndex, (), {"_pool": self._pool, "size": self.size, "_stale": True}

    @property
    def entries(self) -> np.ndarray:
        """A view of all entries as records, which is valid until a key is added."""
        return self._pool.array.view(_ENTRY)[: self._pool.used, 0]

    @property
    def _index(self) -> index.Index:
        return index.Index(
            buckets=self._buckets, mask=len(self._buckets) - 1, salt=self._salt, entries=self._pool.tensor
        )

    @property
    def words(self) -> torch.Tensor:
        return self._pool.tensor

    def in_use(self, chunk_entries: int = CHUNK_ENTRIES) -> Iterator[np.ndarray]:
        """Yields the numbers of all live entries, a chunk at a time."""
        for first in range(0, self._pool.used, chunk_entries):
            yield first + np.flatnonzero(self.entries["flags"][first : first + chunk_entries] & index.USED)

    def _rebuild(self, capacity: int) -> None:
        self._buckets = large_zeros((1 << max(int(capacity / _MAX_LOAD_FACTOR).bit_length(), 10),), torch.int64)
        self._stale = True
        for numbers in self.in_use():
            self._insert(numbers)
        self._stale = False

    def _insert(self, numbers: np.ndarray) -> None:
        addition = index.Addition(known=self._index, size=len(numbers), entries=torch.from_numpy(numbers))
        index.add_entries.launch(index.tasks_for(len(numbers)), addition)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the number of each key's entry, or -1 for an unknown key."""
        if self._stale:  # entries were removed, or a rebuild was interrupted
            self._rebuild(self.size)
        found = np.empty(len(keys), np.int64)
        search = index.Search(
            known=self._index, size=len(keys), keys=torch.from_numpy(keys), found=torch.from_numpy(found)
        )
        index.find_entries.launch(index.tasks_for(len(keys)), search)
        return found

    def find_or_add(self, keys: np.ndarray, step: int = 0, limit: int | None = None) -> np.ndarray:
        """Returns the entry of each of the unique `keys`, after adding the new ones, or the first `limit` of those."""
        found = self.find(keys)
        missing = np.flatnonzero(found < 0)[:limit]
        if len(missing):
            if self.size + len(missing) > _MAX_LOAD_FACTOR * len(self._buckets):
                self._rebuild(self.size + len(missing))
            found[missing] = numbers = self._pool.allocate(len(missing))
            records = np.zeros(len(missing), _ENTRY)
            records["key"] = keys[missing]
            records["step"] = step
            records["row"] = index.NO_ROW
            records["flags"] = index.USED
            self._stale = True  # until they are inserted, in case of Ctrl-C
            self.size += len(missing)
            self._pool.array[numbers] = records.view(np.int64).reshape(-1, index.ENTRY_WORDS)
            self._insert(numbers)
            self._stale = False
        return found

    def remove(self, numbers: np.ndarray) -> None:
        if len(numbers):
            self._stale = True
            self.size -= len(numbers)
            self.entries["flags"][numbers] = 0
            self._pool.free(numbers)
