"""The keys and rows that one rank holds of a table. Every method takes keys that all differ."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..kernels.cpu.rows import rows_of
from ..kernels.cpu.tables import index, update, vectors
from ..kernels.cpu.tables.index import CHANGED, EXPORTED, PINNED
from ._batch import read_rows
from ._directory import AT_ONCE, Directory
from ._initializers import Initializer
from ._pool import Pool

_NEVER = -(2**62)


def initialize(
    table: torch.Tensor, width: int, keys: np.ndarray, rows: np.ndarray, how: Initializer, first_slot: float = 0.0
) -> None:
    places = len(keys), torch.from_numpy(keys), torch.from_numpy(rows)
    settings: tuple[Any, ...] = *places, *how._draws(), float(first_slot)
    birth = vectors.Birth(rows_of(table), width, table.shape[1] // width - 1, *settings)
    vectors.initialize_rows.launch(index.tasks_for(len(keys)), birth)


class Store:
    """A key that is not admitted yet has an entry and no row.

    For increments, an entry is CHANGED if its row differs from the last export's, and EXPORTED if that holds its key.
    """

    def __init__(
        self, width: int, slots: int, first_slot: float, initializer: Initializer, admission: int, lifetime: int | None
    ) -> None:
        self.width, self.slots, self.first_slot, self.initializer = width, slots, first_slot, initializer
        self.admission, self.lifetime = admission, lifetime
        self.clear()

    def clear(self) -> None:
        self.directory, self.rows = Directory(), Pool(self.width * (1 + self.slots), np.float32)
        self.step = 0
        self.deleted: list[np.ndarray] = []  # exported keys that have no entry any more
        self.last_export: tuple[str, int] | None = None  # its identity, and how many parts it has
        self.modified = False  # since then
        self.has_others = False  # keys that were here before that export was loaded

    def _visit(self, found: np.ndarray, occurrences: np.ndarray | None = None, updating: bool = False) -> np.ndarray:
        rows, released = np.empty((2, len(found)), np.int64)
        oldest = _NEVER if self.lifetime is None else self.step - self.lifetime
        counts, spare = (None, None) if occurrences is None else map(torch.from_numpy, (occurrences, released))
        entries = self.directory.words, len(found), torch.from_numpy(found), self.step + updating, oldest
        visit = index.Visit(*entries, counts, self.admission, updating, torch.from_numpy(rows), spare)
        index.visit_entries.launch(index.tasks_for(len(found)), visit)
        if occurrences is not None and self.lifetime is not None:
            self.rows.release(released[released >= 0])
        return rows

    def _start_rows(
        self, keys: np.ndarray, found: np.ndarray, rows: np.ndarray, values: np.ndarray | None = None
    ) -> None:
        if values is None or values.shape[1] < self.rows.array.shape[1]:
            initialize(self.rows.tensor, self.width, keys, rows, self.initializer, self.first_slot)
        if values is not None:
            self.rows.array[rows, : values.shape[1]] = values
        self.directory.entries["flags"][found] |= CHANGED
        self.directory.entries["row"][found] = rows

    def look_up(self, keys: np.ndarray, occurrences: np.ndarray | None) -> np.ndarray:
        """Each key's row, or -1. With `occurrences`, keys are added and counted."""
        if occurrences is None:
            return self._visit(self.directory.find(keys))
        self.modified, found = True, self.directory.find_or_add(keys, self.step)
        rows = self._visit(found, occurrences)
        if len(admitted := np.flatnonzero(rows == index.NEEDS_ROW)):
            rows[admitted] = new = self.rows.take(len(admitted))
            self._start_rows(keys[admitted], found[admitted], new)
        return rows

    def read(self, rows: np.ndarray, missing: float = 0.0, *, with_slots: bool = False) -> torch.Tensor:
        return read_rows(
            self.rows.tensor, rows.astype(np.int64, copy=False), self.width * (1 + self.slots * with_slots), missing
        )

    def update(
        self, keys: np.ndarray, gradients: torch.Tensor, scale: float, rule: update.Rule, frozen: np.ndarray
    ) -> None:
        """One step. Keys without a row are skipped."""
        self.modified, found = True, self._visit(self.directory.find(keys), updating=True)
        rows = torch.from_numpy(np.where(np.isin(keys, frozen), -1, found) if len(frozen) else found)
        sizes = self.width, self.slots, len(keys)
        work = update.Update(rows_of(self.rows.tensor), *sizes, rows, rows_of(gradients), scale, rule)
        update.update_rows.launch(index.tasks_for(len(keys)), work)
        self.step += 1
        if self.lifetime is not None and self.step % self.lifetime == 0:
            self.sweep()

    def assign(self, keys: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        """Admits the keys, and returns their entries. Whatever `values` leave of their rows starts anew."""
        self.modified, found = True, self.directory.find_or_add(keys, self.step)
        self.directory.entries["step"][found] = self.step
        rows = self.directory.entries["row"][found].astype(np.int64)
        rows[rows < 0] = self.rows.take(int((rows < 0).sum()))
        self._start_rows(keys, found, rows, values)
        return found

    def pin(self, key: int) -> None:
        """Gives the key a row, and keeps it from expiring."""
        keys = np.array([key], np.int64)
        found = self.directory.find(keys)
        if found[0] < 0 or self.directory.entries["row"][found[0]] < 0:
            found = self.assign(keys, None)
        self.directory.entries["flags"][found] |= PINNED

    def remove(self, found: np.ndarray) -> None:
        records = self.directory.entries[found]
        if len(exported := records["key"][records["flags"] & EXPORTED != 0]):
            self.deleted.append(exported)
        self.directory.remove(found)
        self.rows.release(records["row"][records["row"] >= 0].astype(np.int64))
        self.modified |= len(found) > 0

    def evict(self, steps_to_live: int) -> int:
        """Returns how many rows went."""
        entries, count = self.directory.entries, 0
        for found in self.directory.in_use():
            old = found[(entries["step"][found] < self.step - steps_to_live) & (entries["flags"][found] & PINNED == 0)]
            count += int((entries["row"][old] >= 0).sum())
            self.remove(old)
        return count

    def sweep(self) -> None:
        """Frees what has expired, which changes no result."""
        if self.lifetime is not None:
            self.evict(self.lifetime)

    def records(self, at_once: int = AT_ONCE) -> Iterator[np.ndarray]:
        """Sweeps, and then gives copies of all entries."""
        self.sweep()
        return (self.directory.entries[found] for found in self.directory.in_use(at_once))

    def move_clock(self, step: int) -> None:
        """Keys keep their age."""
        self.directory.entries["step"] += step - self.step
        self.step = step

    def set_flags(self, on: int, off: int, *, on_without_row: int | None = None) -> None:
        entries = self.directory.entries
        for found in self.directory.in_use():
            raised = on if on_without_row is None else np.where(entries["row"][found] >= 0, on, on_without_row)
            entries["flags"][found] = entries["flags"][found] & ~off | raised
