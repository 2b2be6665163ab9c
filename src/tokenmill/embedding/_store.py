"""The keys and rows that one rank holds of a table. Every method takes keys that all differ."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.cpu.rows import rows_of
from ..kernels.cpu.tables import index, update, vectors
from ..kernels.cpu.tables.index import CHANGED, EXPORTED, PINNED
from ._batch import gather_rows
from ._initializers import Initializer
from ._key_index import CHUNK_ENTRIES, KeyIndex
from ._pool import RowPool

_NEVER = -(2**62)


def initialize(
    table: torch.Tensor, dim: int, keys: np.ndarray, rows: np.ndarray, initializer: Initializer, first_slot: float = 0.0
) -> None:
    """Writes the first values of `keys` into their `rows` of `table`, and resets those rows' optimiser slots."""
    distribution = initializer._distribution()
    initialization = vectors.Birth(
        table=rows_of(table),
        width=dim,
        slots=table.shape[1] // dim - 1,
        size=len(keys),
        keys=torch.from_numpy(keys),
        rows=torch.from_numpy(rows),
        seed=distribution.seed,
        normal=distribution.normal,
        offset=distribution.offset,
        spread=distribution.spread,
        first_slot=float(first_slot),
    )
    vectors.initialize_rows.launch(index.tasks_for(len(keys)), initialization)


class SlotLayout(NamedTuple):
    """The optimiser state that follows each row."""

    state: str = "none"  # names what the slots hold, in checkpoints
    slots: int = 0  # values of state for each value of a row
    first_slot: float = 0.0  # what the first slot starts at; the others start at 0


class Step(NamedTuple):
    """One update of a table."""

    rule: update.Rule
    layout: SlotLayout
    scale: float = 1.0  # multiplies the gradient
    dense: bool = False  # rows without a gradient take the step too, with a gradient of zero


class Store:
    """One rank's shard of a table. A key that is not admitted yet has an entry and no row. Callers hold `lock`.

    For increments, an entry is CHANGED if its row differs from the last export's, and EXPORTED if that holds its key.
    """

    def __init__(
        self, dim: int, layout: SlotLayout, initializer: Initializer, admission: int, steps_to_live: int | None
    ) -> None:
        self.dim = dim
        self.layout = layout
        self.initializer = initializer
        self.admission = admission
        self.steps_to_live = steps_to_live
        self.padding_key: int | None = None  # its row starts as zeros
        self.lock = threading.RLock()
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    @property
    def slots(self) -> int:
        return self.layout.slots

    def clear(self) -> None:
        self.key_index = KeyIndex()
        self.rows = RowPool(self.dim * (1 + self.slots), np.float32)
        self.step = 0
        self._latest: tuple[np.ndarray, np.ndarray] | None = None  # keys that training looked up, and their entries
        self.deleted: list[np.ndarray] = []  # exported keys that have no entry any more
        self.last_export: tuple[str, int] | None = None  # its identity, and how many parts it has
        self.modified = False  # since then
        self.has_others = False  # keys that were here before that export was loaded

    def restart_slots(self, layout: SlotLayout) -> None:
        """Gives every row new optimiser state."""
        if layout.slots != self.slots:
            self.rows = self.rows.with_width(self.dim * (1 + layout.slots), kept=self.dim)
        self.layout = layout
        slots = self.rows.array[: self.rows.used, self.dim :]
        slots[:, : self.dim] = layout.first_slot
        slots[:, self.dim :] = 0

    def read_slots(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns copies of (the admitted keys [n] in rising order, their slots [n, slots * dim])."""
        records = self.sorted_records()
        records = records[records["row"] >= 0]
        return records["key"].copy(), self.rows.array[records["row"], self.dim :]

    def write_slots(self, keys: np.ndarray, slots: np.ndarray) -> None:
        """Sets the optimiser slots [keys, slots * dim]. Keys without a row are skipped."""
        for first in range(0, len(keys), CHUNK_ENTRIES):
            rows = self.look_up(keys[first : first + CHUNK_ENTRIES], None)
            self.rows.array[rows[rows >= 0], self.dim :] = slots[first : first + CHUNK_ENTRIES][rows >= 0]

    def _visit(self, found: np.ndarray, occurrences: np.ndarray | None = None, updating: bool = False) -> np.ndarray:
        """Returns the rows of the `found` entries, after applying expiry and, in training, admission."""
        rows, released = np.empty((2, len(found)), np.int64)
        oldest = _NEVER if self.steps_to_live is None else self.step - self.steps_to_live
        visit = index.Visit(
            entries=self.key_index.words,
            size=len(found),
            found=torch.from_numpy(found),
            step=self.step + updating,
            oldest=oldest,
            occurrences=None if occurrences is None else torch.from_numpy(occurrences),
            admission=self.admission,
            updating=updating,
            rows=torch.from_numpy(rows),
            released=None if occurrences is None else torch.from_numpy(released),
        )
        index.visit_entries.launch(index.tasks_for(len(found)), visit)
        if occurrences is not None and self.steps_to_live is not None:
            self.rows.free(released[released >= 0])
        return rows

    def _start_rows(
        self, keys: np.ndarray, found: np.ndarray, rows: np.ndarray, values: np.ndarray | None = None
    ) -> None:
        if values is None or values.shape[1] < self.rows.array.shape[1]:
            initialize(self.rows.tensor, self.dim, keys, rows, self.initializer, self.layout.first_slot)
            if self.padding_key is not None:
                self.rows.array[rows[keys == self.padding_key], : self.dim] = 0
        if values is not None:
            self.rows.array[rows, : values.shape[1]] = values
        self.key_index.entries["flags"][found] |= CHANGED
        self.key_index.entries["row"][found] = rows

    def look_up(self, keys: np.ndarray, occurrences: np.ndarray | None) -> np.ndarray:
        """Returns each key's row, or -1. With `occurrences`, keys are added and counted."""
        if occurrences is None:
            return self._visit(self.key_index.find(keys))
        self.modified = True
        found = self.key_index.find_or_add(keys, self.step)
        self._latest = keys, found
        rows = self._visit(found, occurrences)
        if len(admitted := np.flatnonzero(rows == index.NEEDS_ROW)):
            rows[admitted] = new = self.rows.allocate(len(admitted))
            self._start_rows(keys[admitted], found[admitted], new)
        return rows

    def read(self, rows: np.ndarray, missing: float = 0.0, *, with_slots: bool = False) -> torch.Tensor:
        return gather_rows(
            self.rows.tensor, rows.astype(np.int64, copy=False), self.dim * (1 + self.slots * with_slots), missing
        )

    def update(self, keys: np.ndarray, gradients: torch.Tensor, step: Step, frozen: np.ndarray) -> None:
        """Takes one step with `gradients` [keys, dim]. Frozen keys, and keys without a row, are skipped."""
        self.modified = True
        found = self._latest[1] if self._latest and self._latest[0] is keys else self.key_index.find(keys)
        rows = self._visit(found, updating=True)
        self._update_rows(np.where(np.isin(keys, frozen), -1, rows) if len(frozen) else rows, gradients, step)
        if step.dense:
            self._update_others(np.append(found, self.key_index.find(frozen)), step)
        self.step += 1
        if self.steps_to_live is not None and self.step % self.steps_to_live == 0:
            self.sweep()

    def _update_rows(self, rows: np.ndarray, gradients: torch.Tensor, step: Step) -> None:
        work = update.Update(
            table=rows_of(self.rows.tensor),
            width=self.dim,
            slots=step.layout.slots,
            size=len(rows),
            rows=torch.from_numpy(rows),
            gradients=rows_of(gradients),
            scale=step.scale,
            rule=step.rule,
        )
        update.update_rows.launch(index.tasks_for(len(rows)), work)

    def _update_others(self, skipped: np.ndarray, step: Step) -> None:
        """Steps all entries but `skipped` with a gradient of zero. That does not keep their keys alive."""
        entries = self.key_index.entries
        idle = (entries["flags"] & index.USED != 0) & (entries["row"] >= 0)
        idle[skipped[skipped >= 0]] = False
        np.bitwise_or(entries["flags"], CHANGED, out=entries["flags"], where=idle)
        rows = entries["row"][idle].astype(np.int64)
        zeros = torch.from_numpy(np.zeros(self.dim, np.float32))
        self._update_rows(rows, zeros.expand(len(rows), -1), step)

    def assign(self, keys: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        """Admits the keys, and returns their entries. Whatever `values` leave of their rows starts anew."""
        self.modified = True
        found = self.key_index.find_or_add(keys, self.step)
        self.key_index.entries["step"][found] = self.step
        rows = self.key_index.entries["row"][found].astype(np.int64)
        rows[rows < 0] = self.rows.allocate(int((rows < 0).sum()))
        self._start_rows(keys, found, rows, values)
        return found

    def pin(self, key: int) -> None:
        """Gives the key a row, and keeps it from expiring."""
        keys = np.array([key], np.int64)
        found = self.key_index.find(keys)
        if found[0] < 0 or self.key_index.entries["row"][found[0]] < 0:
            found = self.assign(keys, None)
        self.key_index.entries["flags"][found] |= PINNED

    def remove(self, found: np.ndarray) -> None:
        records = self.key_index.entries[found]
        if len(exported := records["key"][records["flags"] & EXPORTED != 0]):
            self.deleted.append(exported)
        self._latest = None
        self.key_index.remove(found)
        self.rows.free(records["row"][records["row"] >= 0].astype(np.int64))
        self.modified |= len(found) > 0

    def evict(self, steps_to_live: int) -> int:
        """Removes the unpinned keys that are older than `steps_to_live`, and returns how many rows that freed."""
        entries = self.key_index.entries
        count = 0
        for found in self.key_index.in_use():
            old = found[(entries["step"][found] < self.step - steps_to_live) & (entries["flags"][found] & PINNED == 0)]
            count += int((entries["row"][old] >= 0).sum())
            self.remove(old)
        return count

    def sweep(self) -> None:
        """Frees what has expired, which changes no result."""
        if self.steps_to_live is not None:
            self.evict(self.steps_to_live)

    def records(self, chunk_entries: int = CHUNK_ENTRIES) -> Iterator[np.ndarray]:
        """Sweeps, and then gives copies of all entries."""
        self.sweep()
        return (self.key_index.entries[found] for found in self.key_index.in_use(chunk_entries))

    def sorted_records(self) -> np.ndarray:
        """Sweeps, and then returns copies of all entries in rising order of key."""
        records = np.concatenate([self.key_index.entries[:0], *self.records()])
        return records[records["key"].argsort()]

    def move_clock(self, step: int) -> None:
        """Sets the table's step, and shifts the entries' steps so that keys keep their age."""
        self.key_index.entries["step"] += step - self.step
        self.step = step

    def set_flags(self, on: int, off: int, *, on_without_row: int | None = None) -> None:
        entries = self.key_index.entries
        for found in self.key_index.in_use():
            raised = on if on_without_row is None else np.where(entries["row"][found] >= 0, on, on_without_row)
            entries["flags"][found] = entries["flags"][found] & ~off | raised
