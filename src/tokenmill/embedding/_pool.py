"""An array that grows without ever being in memory twice."""

import mmap
import sys
from typing import Any

import numpy as np
import torch

from ..runtime.memory import huge_mapping

_PIECE = 8 << 20  # bytes that are copied and then given back at a time
_UNRESERVED = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE: room that is not touched costs nothing
_GROWTH = 4
_MAX_ROWS = 2**31 - 2


class RowPool:
    """A free-list allocator of the rows of `array`. Growing replaces `array` and `tensor`."""

    def __init__(self, width: int, dtype: type[np.generic]) -> None:
        self._width = width
        self._dtype = np.dtype(dtype)
        self.used = 0  # rows that have ever been handed out
        self._free_rows: list[np.ndarray] = []
        self._adopt(self._mapping_for(1024))

    def __getstate__(self) -> dict[str, Any]:
        return {"rows": self.array[: self.used], "released": self._free_rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows = state["rows"]
        self._width = rows.shape[1]
        self._dtype = rows.dtype
        self.used = len(rows)
        self._free_rows = state["released"]
        self._adopt(self._mapping_for(max(self.used, 1024)))
        self.array[: self.used] = rows

    def _mapping_for(self, rows: int) -> mmap.mmap:
        return huge_mapping(rows * self._width * self._dtype.itemsize, _UNRESERVED)

    def _adopt(self, mapping: mmap.mmap) -> None:
        self._mapping = mapping
        self.array = np.frombuffer(mapping, self._dtype).reshape(-1, self._width)
        self.tensor = torch.from_numpy(self.array)

    def _grow(self, rows: int) -> None:
        old = self._mapping
        new = self._mapping_for(min(_GROWTH * rows, _MAX_ROWS))
        starts = list(range(0, self.array[: self.used].nbytes, _PIECE))
        copied = np.frombuffer(new, np.uint8)
        source = np.frombuffer(old, np.uint8)

        def move_the_rest() -> None:
            while starts:
                piece = slice(starts[-1], min(starts[-1] + _PIECE, len(source)))
                copied[piece] = source[piece]
                starts.pop()
                old.madvise(mmap.MADV_DONTNEED, piece.start, piece.stop - piece.start)

        try:
            move_the_rest()
        finally:  # after Ctrl-C, too: the old memory has holes by now
            move_the_rest()
            self._adopt(new)

    def with_width(self, width: int, kept: int) -> "RowPool":
        """Returns a pool with the same rows handed out, and with the first `kept` values of each."""
        pool = RowPool(width, self._dtype.type)
        pool.allocate(self.used)
        pool.array[: self.used, :kept] = self.array[: self.used, :kept]
        pool._free_rows = list(self._free_rows)
        return pool

    def allocate(self, count: int) -> np.ndarray:
        """Returns the numbers of `count` rows, freed ones first. Their contents are undefined."""
        parts = []
        while count and self._free_rows:
            last = self._free_rows.pop()
            self.free(last[count:])
            parts.append(last[:count])
            count -= len(parts[-1])
        if self.used + count > _MAX_ROWS:
            raise MemoryError(f"a table holds at most {_MAX_ROWS} keys on each rank")
        if self.used + count > len(self.array):
            self._grow(self.used + count)
        self.used += count
        return np.concatenate([*parts, np.arange(self.used - count, self.used)])

    def free(self, rows: np.ndarray) -> None:
        if len(rows):
            self._free_rows.append(rows)
