"""Tensor parallelism: which part of a layer a rank holds, and how the results come together in a recorded step."""

import itertools
from typing import NamedTuple, TypeVar

import torch

from .. import runtime
from .communicator import Communicator, even_cuts, plain

T = TypeVar("T")

_GROUPS = 256, 128, 64  # of quantised inputs, which a cut had better not divide
_SMALLEST_GROUP = 32
_TOLERATED_EXCESS = 1.05  # of the largest part over an even one


class Shard(NamedTuple):
    """One rank's place in a tensor parallel group."""

    rank: int = 0
    ranks: int = 1
    communicator: Communicator | None = None

    def of(self, units: int, unit_size: int = 1) -> slice:
        """Returns this rank's elements, where `units` runs of `unit_size` are divided evenly and none is cut."""
        cuts = even_cuts(units, self.ranks)
        return slice(cuts[self.rank] * unit_size, cuts[self.rank + 1] * unit_size)

    def of_channels(self, count: int) -> slice:
        """Returns this rank's channels, cut between the largest quantisation groups that leave the parts about even."""
        fair = [
            size
            for size in _GROUPS
            if -(-count // (size * self.ranks)) * size * self.ranks <= _TOLERATED_EXCESS * count
        ]
        size = fair[0] if fair else _SMALLEST_GROUP if count >= _SMALLEST_GROUP * self.ranks else 1
        own = self.of(-(-count // size), size)
        return slice(own.start, min(own.stop, count))

    def of_heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Returns this rank's query heads and KV heads.

        With more ranks than KV heads, each KV head is replicated on several ranks, which divide its query heads.
        """
        queries_per_kv = heads // kv_heads
        if self.ranks <= kv_heads:
            return range(heads)[self.of(kv_heads, queries_per_kv)], range(kv_heads)[self.of(kv_heads)]
        head = self.rank * kv_heads // self.ranks
        peers = [rank for rank in range(self.ranks) if rank * kv_heads // self.ranks == head]
        own = Shard(rank=peers.index(self.rank), ranks=len(peers)).of(queries_per_kv)
        return range(head * queries_per_kv, (head + 1) * queries_per_kv)[own], range(head, head + 1)

    def once(self, term: T) -> T | None:
        """Returns `term` on rank 0 and None elsewhere, so that it enters an all-reduce only once."""
        return term if self.rank == 0 else None

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """All-reduces `x` in place, and returns it."""
        if (communicator := self.communicator) is not None:
            runtime.host_step(lambda: communicator.sum(x))
        return x

    def gather_columns(self, part: torch.Tensor, out: torch.Tensor) -> None:
        """Gathers each rank's `part` of the columns of the matrix `out`. Only rank 0 receives them."""
        communicator = self.communicator
        rows = len(out)
        assert communicator is not None
        columns = [slice(*ends) for ends in itertools.pairwise(even_cuts(out.shape[1], self.ranks))]
        sizes = [rows * (own.stop - own.start) * (self.rank == 0) for own in columns]

        def gather() -> None:
            arrivals = communicator.exchange(part.view(-1), [part.numel()] + [0] * (self.ranks - 1), sizes)
            for own, values in zip(columns, arrivals.split(sizes) if self.rank == 0 else (), strict=False):
                plain(out)[:, own] = plain(values.view(rows, -1))

        if rows:
            runtime.host_step(gather)


WHOLE = Shard()
