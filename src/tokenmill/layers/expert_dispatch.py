"""Expert parallelism under data parallelism: each rank's own tokens travel to their experts and back."""

import dataclasses

import numpy as np
import torch

from .. import ops
from ..formats.input_transform import PLAIN
from ..formats.weights import format_of
from ..parallel import ExpertParallelism
from ..parallel.communicator import plain, sizes_between
from ..parallel.dispatcher import CHOICES, COUNTS
from .expert_parallel import ExpertParallelExperts
from .experts import ExpertSizes
from .linear import Rows
from .loader import Loader


class DispatchedExperts(ExpertParallelExperts):
    """The experts in this rank's slots of one layer, which compute the rows of all ranks."""

    def __init__(
        self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str, parallelism: ExpertParallelism
    ) -> None:
        super().__init__(loader, prefix, sizes, activation, parallelism)
        self.device = loader.device
        assert parallelism.dispatcher
        self._dispatcher = parallelism.dispatcher
        self._number = len(self._dispatcher.layers)
        self._dispatcher.layers.append(self)
        self._dispatcher.most_slots = max(self._dispatcher.most_slots, *sizes_between(self._cuts))
        self._choices = 0  # of all ranks, since the last rebalancing
        first = [self.up, self.gate or self.up]
        groups = {format_of(one.weight).input_group if one.transform is PLAIN else None for one in first}
        self._group = groups.pop() if len(groups) == 1 else None  # of the 8-bit codes that the experts take

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, residual: torch.Tensor | None
    ) -> torch.Tensor:
        slots = self._pick_slots(chosen)
        tokens, rows, offsets = ops.sort_by_expert(slots, len(self.layout))
        counts = np.split(np.diff(offsets.numpy(force=True)), self._cuts[1:-1])
        announcement = self._dispatcher.announcement(self._number)
        announcement[:, CHOICES] = chosen.numel()
        for row, own in zip(announcement, counts, strict=True):
            row[COUNTS : COUNTS + len(own)] = own
        heard = self._dispatcher.wait_for_turn(announcement)
        results = self._serve(x, tokens, [int(own.sum()) for own in counts], heard)
        return ops.combine_experts(results, weights, rows, residual=residual)

    def serve_others(self, heard: np.ndarray) -> None:
        x = torch.empty(0, self.sizes.hidden_size, dtype=torch.float32, device=self.device)
        self._serve(x, x.new_empty(0, dtype=torch.int32), [0] * len(heard), heard)

    def _dispatch(self, x: torch.Tensor, tokens: torch.Tensor, sizes: list[list[int]], order: torch.Tensor) -> Rows:
        """Sends the rows `tokens` of `x`, and returns those that arrive, in this `order`."""

        def travel(part: torch.Tensor) -> torch.Tensor:
            return ops.gather(self._communicator.exchange(ops.gather(part, tokens), *sizes), order)

        if self._group is None:
            return travel(x)
        codes = ops.quantize_rows(x, self._group)
        shape = len(order), x.shape[1]
        return dataclasses.replace(codes, data=travel(codes.data), statistics=travel(codes.statistics), shape=shape)

    def _serve(self, x: torch.Tensor, tokens: torch.Tensor, sent: list[int], heard: np.ndarray) -> torch.Tensor:
        """Runs one round. Returns the experts' results for this rank's `tokens`, which are sorted by slot."""
        counts = heard[:, COUNTS : COUNTS + self._stop - self._first]  # [ranks, slots]
        received = counts.sum(1).tolist()
        by_slot = np.repeat(np.tile(np.arange(counts.shape[1]), len(counts)), counts.ravel()).argsort(kind="stable")
        order, back, offsets = (
            torch.from_numpy(indices.astype(np.int32)).to(self.device)
            for indices in (by_slot, by_slot.argsort(), np.append(0, counts.sum(0).cumsum()))
        )
        arrivals = self._dispatch(x, tokens, [sent, received], order)
        results = ops.gather(self.results(arrivals, None, offsets), back) if len(order) else x[:0]
        results = self._communicator.exchange(results, received, sent)
        self._choices += int(heard[:, CHOICES].sum())
        period = self._parallelism.rebalance_tokens
        if period and self._choices >= period * self.sizes.top_k:
            self._choices = 0
            self._communicator.sum(loads := torch.from_numpy(self._loads).to(self.device, copy=True))
            self._loads[:] = plain(loads.cpu())
            self._rebalance()
        return results
