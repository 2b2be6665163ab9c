"""Expert parallelism with load balancing: experts lie whole on different ranks, and move as their load does.

Every rank has all of a step's tokens and routes them alike, so dispatch moves nothing: a rank gathers the rows of its
own slots. Each result then travels to the rank that owns its token, which adds them in order of choice and shares the
sums. So no bit depends on where an expert lies.
"""

import numpy as np
import torch

from .. import ops, runtime
from ..ops.internal import allocator
from ..parallel import ExpertParallelism, balance
from ..parallel.communicator import even_cuts, plain
from .experts import ExpertSizes, ExpertStack
from .loader import ALL, Loader

_WORTH_MOVING = 0.97  # of the imbalance that there is


class ExpertParallelExperts(ExpertStack):
    """The experts in this rank's slots of one layer."""

    def __init__(
        self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str, parallelism: ExpertParallelism
    ) -> None:
        self._parallelism = parallelism
        self._communicator = parallelism.communicator
        self._name = f"{prefix}.{sizes.first}" if sizes.first else prefix
        self._cuts = even_cuts(sizes.count + parallelism.redundant, self._communicator.ranks)
        self._first, self._stop = self._cuts[self._communicator.rank : self._communicator.rank + 2]
        self._loads = np.zeros(sizes.count, np.int64)  # choices since the last rebalancing
        self._adopt(balance.first_layout(sizes.count, self._cuts))
        super().__init__(loader, prefix, sizes, activation, self.layout[self._first : self._stop].tolist(), ALL)
        if parallelism.rebalance_tokens:  # experts that arrive later may not prepare both inputs alike
            self._fused &= self.up.transform.order is None and self.up.transform.smooth is None

    def _adopt(self, layout: np.ndarray) -> None:
        self.layout = layout
        self._replicas = np.bincount(layout)
        self._slots = layout.argsort(kind="stable")  # expert by expert
        self._slots_from = self._replicas.cumsum() - self._replicas  # where each expert's start among those
        self._parallelism.layers[self._name] = layout, self._loads, self._cuts

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, residual: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns `residual` plus the sum of the `chosen` [tokens, top_k] experts' outputs, times their `weights`."""
        allocate = allocator(x.device)
        owners = even_cuts(len(x), self._communicator.ranks)
        slots = allocate(chosen.shape, torch.int32)
        out = allocate(x.shape, torch.float32)
        runtime.host_step(lambda: self._choose_slots(chosen, slots))
        tokens, rows, offsets = ops.sort_by_expert(slots, len(self.layout))
        results = self.results(x, tokens, offsets[self._first : self._stop + 1])
        runtime.host_step(lambda: self._combine_all_to_all(results, tokens, offsets, owners))
        own = slice(*owners[self._communicator.rank : self._communicator.rank + 2])
        ops.combine_experts(
            results, weights[own], rows[own], residual=None if residual is None else residual[own], out=out[own]
        )
        runtime.host_step(lambda: self._communicator.share_rows(out, owners))
        return out

    def _choose_slots(self, chosen: torch.Tensor, slots: torch.Tensor) -> None:
        """Fills `slots`. All ranks count the same choices, so they rebalance together."""
        period = self._parallelism.rebalance_tokens
        if period and self._loads.sum() >= period * self.sizes.top_k:
            self._rebalance()
        slots.copy_(self._pick_slots(chosen))

    def _pick_slots(self, chosen: torch.Tensor) -> torch.Tensor:
        """Maps each chosen expert to a slot, and counts the choices. An expert's replicas take turns."""
        experts = chosen.numpy(force=True).ravel()
        counts = np.bincount(experts, minlength=len(self._loads))
        order = experts.argsort(kind="stable")
        turns = order.argsort() + (self._loads - counts.cumsum() + counts)[experts]
        picked = self._slots[self._slots_from[experts] + turns % self._replicas[experts]]
        self._loads += counts
        return torch.from_numpy(picked.astype(np.int32)).view(chosen.shape).to(chosen.device)

    def _combine_all_to_all(
        self, results: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor, owners: list[int]
    ) -> None:
        """Sends each row of `results` to the rank that owns its token, where it takes the same place."""
        communicator = self._communicator
        bounds = offsets.numpy(force=True)[self._cuts]
        owner_of = np.searchsorted(owners, tokens.numpy(force=True), "right") - 1  # for each sorted row
        made = owner_of[bounds[communicator.rank] : bounds[communicator.rank + 1]]
        leaving = bounds[communicator.rank] + made.argsort(kind="stable")
        arriving = np.flatnonzero(owner_of == communicator.rank)
        sizes = (
            np.bincount(made, minlength=communicator.ranks).tolist(),
            np.diff(np.searchsorted(arriving, bounds)).tolist(),
        )
        plain(results)[arriving] = plain(communicator.exchange(torch.as_tensor(plain(results)[leaving]), *sizes))

    def _rebalance(self) -> None:
        """Moves experts if that evens out the load enough. Weights move in place, so recorded steps stay valid."""
        layout = balance.balanced_layout(self.layout, self._loads, self._cuts)
        communicator = self._communicator
        now, then = (balance.imbalance(one, self._loads, self._cuts) for one in (self.layout, layout))
        self._loads.fill(0)
        if then > _WORTH_MOVING * now:
            return
        sources, targets = balance.moves_between(self.layout, layout, self._cuts)
        senders, receivers = (np.searchsorted(self._cuts, slots, "right") - 1 for slots in (sources, targets))
        sent = senders == communicator.rank
        received = receivers == communicator.rank
        sizes = [
            np.bincount(peers, minlength=communicator.ranks).tolist() for peers in (receivers[sent], senders[received])
        ]
        for part in self.parts():
            slots = plain(part.view(len(part), -1).view(torch.uint8))
            leaving = torch.as_tensor(slots[sources[sent] - self._first])
            slots[targets[received] - self._first] = plain(communicator.exchange(leaving, *sizes))
        self._adopt(layout)
        self._parallelism.moves += len(targets)
