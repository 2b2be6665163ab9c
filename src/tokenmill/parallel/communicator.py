"""Collectives over a `torch.distributed` process group. All work in place, on contiguous tensors."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed

dist: Any = torch.distributed  # its type stubs lack much of it
_SMALL_BYTES = 32 << 10  # up to here, a second round trip would cost more than sending everything to everyone


def plain(x: torch.Tensor) -> Any:
    """Returns a view for copies and sums: NumPy's on the CPU, where torch's threads would take other ranks' cores."""
    return x.numpy() if x.is_cpu and x.dtype != torch.bfloat16 else x


def even_cuts(count: int, parts: int) -> list[int]:
    """Returns the `parts + 1` bounds that divide `count` items as evenly as can be."""
    return [count * part // parts for part in range(parts + 1)]


def sizes_between(cuts: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(cuts)]


class Communicator:
    """One rank's end of a process group: all-to-all, all-gather, broadcast and all-reduce."""

    def __init__(self, group: Any, finish: Callable[[Any], object] = lambda work: work.wait()) -> None:
        """`finish` waits for a collective that has been started."""
        self._group = group
        self.finish = finish
        self.rank: int = group.rank()
        self.ranks: int = group.size()

    @classmethod
    def over(cls, name: str, group: Any) -> "Communicator":
        """Checks and wraps a process group that the user has passed as the argument `name`."""
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{name} must be a torch.distributed process group, not {type(group).__name__}")
        return cls(group)

    def start_exchange(self, x: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> tuple[torch.Tensor, Any]:
        """Starts an all-to-all, in which rank r is sent the next `sent[r]` rows of `x` and sends `received[r]`.

        Returns the tensor that the rows arrive in, in order of rank, and the work to `finish`.
        """
        arrivals = x.new_empty((sum(received), *x.shape[1:]))
        row = math.prod(x.shape[1:]) * x.element_size()
        parts = ((rows.view(-1) if rows.numel() else rows.new_empty(0)).view(torch.uint8) for rows in (arrivals, x))
        sizes = ([count * row for count in counts] for counts in (received, sent))  # as bytes, any dtype can travel
        return arrivals, self._group.alltoall_base(*parts, *sizes, dist.AllToAllOptions())

    def exchange(self, x: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Runs the all-to-all of `start_exchange` to its end."""
        arrivals, work = self.start_exchange(x, sent, received)
        self.finish(work)
        return arrivals

    def gather(self, x: torch.Tensor, counts: Sequence[int] | None = None) -> torch.Tensor:
        """All-gathers the ranks' rows, in order of rank. `counts` says how many each has, if they differ."""
        copies = x.new_empty((self.ranks, *x.shape))
        plain(copies)[:] = plain(x)
        return self.exchange(copies.flatten(0, 1), [len(x)] * self.ranks, counts or [len(x)] * self.ranks)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which JSON must be able to hold. The group must take tensors on the CPU."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = self.gather(torch.tensor([len(text)])).tolist()
        return [json.loads(part.numpy().tobytes()) for part in self.gather(text, lengths).split(lengths)]

    @contextlib.contextmanager
    def all_succeeding(self) -> Iterator[None]:
        """Surrounds work that needs no other rank. If it is refused on one, all raise that one's error."""
        try:
            yield
        except (TypeError, ValueError, OSError, MemoryError) as error:
            with contextlib.suppress(ConnectionError):
                self.all_gather_object(f"on rank {self.rank}: {error}")
            raise
        if errors := [error for error in self.all_gather_object(None) if error]:
            raise ValueError(errors[0])

    def share_rows(self, x: torch.Tensor, cuts: Sequence[int]) -> None:
        """All-gathers in place: rank r has rows `cuts[r]` to `cuts[r + 1]` of `x`, and receives the others."""
        plain(x)[:] = plain(self.gather(x[cuts[self.rank] : cuts[self.rank + 1]], sizes_between(cuts)))

    def broadcast(self, x: torch.Tensor) -> None:
        """Overwrites `x` with rank 0's."""
        if x.numel():
            options = dist.BroadcastOptions()
            options.rootRank = 0
            self.finish(self._group.broadcast([x], options))

    def start_sum(self, x: torch.Tensor) -> Any:
        """Starts the library's own all-reduce of `x`, and returns the work to `finish`."""
        return self._group.allreduce([x])

    def sum(self, x: torch.Tensor) -> None:
        """All-reduces `x` in place. On the CPU, values are added in order of rank.

        Gloo's all-reduce orders them by their place in the tensor, so a token's bits would depend on its batch.
        """
        if not x.numel():
            return
        if not x.is_cpu:
            self.finish(self.start_sum(x))
            return
        flat = x.view(-1)
        cuts = even_cuts(x.numel(), self.ranks)
        one_shot = self.ranks == 2 or x.nbytes <= _SMALL_BYTES
        own = flat if one_shot else flat[cuts[self.rank] : cuts[self.rank + 1]]
        terms = self.gather(flat) if one_shot else self.exchange(flat, sizes_between(cuts), [len(own)] * self.ranks)
        total = plain(own)
        first, *others = plain(terms.view(self.ranks, -1))
        total[:] = first
        for term in others:
            total += term
        if not one_shot:
            self.share_rows(flat, cuts)
