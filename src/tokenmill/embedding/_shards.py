"""Row-wise sharding: keys go to the ranks that own them by all-to-all, and their rows come back the same way."""

from typing import Any, NoReturn, Self

import numpy as np
import torch

from ..parallel import Communicator
from ._batch import gather_rows, unique_keys


def owners(keys: np.ndarray, ranks: int) -> np.ndarray:
    """Returns each key's rank, by Fibonacci hashing.

    Stored files depend on this: the top half of key * 2^64 / the golden ratio, scaled to the number of ranks.
    """
    spread = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return (spread * np.uint64(ranks) >> np.uint64(32)).astype(np.int32)


class TableCommunicator(Communicator):
    """The process group of a table, which the table's copies share."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a table with a process group cannot be pickled; use tokenmill.embedding.save and load")


def communicator_for(group: Any) -> Communicator | None:
    return None if group is None else TableCommunicator.over("group", group)


def is_own(keys: np.ndarray, communicator: Communicator | None) -> np.ndarray:
    """Returns whether this rank holds each of the keys."""
    return owners(keys, communicator.ranks) == communicator.rank if communicator else np.ones(len(keys), bool)


def rank_metadata(communicator: Communicator | None) -> dict[str, int]:
    return {"rank": communicator.rank if communicator else 0, "ranks": communicator.ranks if communicator else 1}


class KeyExchange:
    """The all-to-all of one lookup's keys. Making one is a collective, after which `arrived` holds this rank's."""

    def __init__(self, communicator: Communicator, keys: np.ndarray) -> None:
        owner = owners(keys, communicator.ranks)
        self._communicator = communicator
        self._order = owner.astype(np.uint16).argsort(kind="stable")
        sent = torch.from_numpy(np.bincount(owner, minlength=communicator.ranks))
        ones = [1] * communicator.ranks
        self._sent = sent.tolist()
        self._received = communicator.exchange(sent, ones, ones).tolist()
        self.arrived = unique_keys(self._forward(torch.from_numpy(keys[self._order])).numpy())

    def _forward(self, ordered: torch.Tensor) -> torch.Tensor:
        return self._communicator.exchange(ordered, self._sent, self._received)

    def reduce_counts(self, counts: np.ndarray) -> np.ndarray:
        """Sends a count for each key that was sent, and returns the total for each key that has arrived."""
        arrivals = self._forward(torch.from_numpy(counts[self._order])).numpy()
        return np.bincount(self.arrived.inverse, arrivals, len(self.arrived.keys)).astype(np.int64)

    def reduce_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Sends a row for each key that was sent, and returns the sum for each key that has arrived."""
        return self.arrived.sum(self._forward(gather_rows(rows, self._order, rows.shape[1])))

    def return_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Sends back a row for each key that has arrived, and returns one for each key that was sent."""
        dim = rows.shape[1]
        places = np.empty_like(self._order)
        places[self._order] = np.arange(len(places))
        answers = self._communicator.exchange(gather_rows(rows, self.arrived.inverse, dim), self._received, self._sent)
        return gather_rows(answers, places, dim)
