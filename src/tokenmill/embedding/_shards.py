"""Sends keys to the ranks that own them."""

from typing import Any, NoReturn, Self

import numpy as np
import torch

from ..parallel import Communicator
from ._batch import distinct, read_rows


def owners(keys: np.ndarray, ranks: int) -> np.ndarray:
    """Stored files depend on this: the top half of key * 2^64 / the golden ratio, scaled to the number of ranks."""
    spread = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return (spread * np.uint64(ranks) >> np.uint64(32)).astype(np.int32)


class TableLink(Communicator):
    """The process group of a table, which the table's copies share."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a table with a process group cannot be pickled; use tokenmill.embedding.save and load")


def link_over(group: Any) -> Communicator | None:
    return None if group is None else TableLink.over("group", group)


def is_own(keys: np.ndarray, communicator: Communicator | None) -> np.ndarray:
    """Returns whether this rank holds each of the keys."""
    return owners(keys, communicator.ranks) == communicator.rank if communicator else np.ones(len(keys), bool)


def place_of(communicator: Communicator | None) -> dict[str, int]:
    return {"rank": communicator.rank if communicator else 0, "ranks": communicator.ranks if communicator else 1}


class Delivery:
    """Making one is a collective. `arrived` is then all that the ranks have sent to this one."""

    def __init__(self, communicator: Communicator, keys: np.ndarray) -> None:
        owner = owners(keys, communicator.ranks)
        self._link = communicator
        self._order = owner.astype(np.uint16).argsort(kind="stable")
        sent = torch.from_numpy(np.bincount(owner, minlength=communicator.ranks))
        ones = [1] * communicator.ranks
        self._sent = sent.tolist()
        self._received = communicator.exchange(sent, ones, ones).tolist()
        self.arrived = distinct(self._forward(torch.from_numpy(keys[self._order])).numpy())

    def _forward(self, ordered: torch.Tensor) -> torch.Tensor:
        return self._link.exchange(ordered, self._sent, self._received)

    def add_counts(self, counts: np.ndarray) -> np.ndarray:
        """From a number for each key that was sent to the total for each that has arrived."""
        arrivals = self._forward(torch.from_numpy(counts[self._order])).numpy()
        return np.bincount(self.arrived.inverse, arrivals, len(self.arrived.keys)).astype(np.int64)

    def add_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return self.arrived.sum(self._forward(read_rows(rows, self._order, rows.shape[1])))

    def answer(self, rows: torch.Tensor) -> torch.Tensor:
        """From a row for each key that has arrived to one for each that was sent."""
        width = rows.shape[1]
        places = np.empty_like(self._order)
        places[self._order] = np.arange(len(places))
        answers = self._link.exchange(read_rows(rows, self.arrived.inverse, width), self._received, self._sent)
        return read_rows(answers, places, width)
