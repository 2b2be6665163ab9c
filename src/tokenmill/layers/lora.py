"""LoRA (Hu et al., 2021) with several adapters in one batch, as grouped GEMMs over rows that are sorted by adapter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import ops
from ..checkpoints.adapter import Adapter
from ..ops.internal import allocator


class Adapters:
    """A model's adapters, and where each one's rows lie in the step that is being run or recorded."""

    def __init__(self, sources: Sequence[Adapter]) -> None:
        self.sources = sources
        self.offsets = torch.empty(0)

    def select(self, adapters: torch.Tensor) -> None:
        """Takes each token's adapter, in ascending order. The rows of number 0 come first, and have none."""
        self.offsets = ops.sort_by_expert(adapters[:, None], len(self.sources) + 1).offsets[1:]

    def factors(
        self, module: str, shape: tuple[int, int], rows: slice | torch.Tensor, columns: slice
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns A [adapters, rank, columns] and B [adapters, rows, rank], padded with zeros to the highest rank."""
        found = {index: pair for index, one in enumerate(self.sources) if (pair := one.factors(module, shape))}
        if not found:
            return None
        rank = max(len(a) for a, _ in found.values())
        all_a = torch.zeros(len(self.sources), rank, shape[1], dtype=torch.float32)
        all_b = torch.zeros(len(self.sources), shape[0], rank, dtype=torch.float32)
        for index, (a, b) in found.items():
            all_a[index, : len(a)] = a
            all_b[index, :, : len(a)] = b
        return all_a[:, :, columns], all_b[:, rows]


class Expansion(NamedTuple):
    """The B of one of the projections that a layer merges."""

    ranks: slice  # of the layer's A
    outputs: slice
    weight: ops.PackedExperts | torch.Tensor


class LoRA(NamedTuple):
    """What the adapters add to one linear layer. One launch applies the A of all its projections."""

    adapters: Adapters
    shrink: ops.PackedExperts | torch.Tensor
    expansions: Sequence[Expansion]

    def add(self, x: torch.Tensor, y: torch.Tensor, scale: float) -> None:
        """Adds scale * B A x to `y` [tokens, out_features] in place. Rows without an adapter are not touched."""
        offsets = self.adapters.offsets
        low = allocator(x.device)((len(x), self.shrink.shape[1]), torch.float32)
        ops.grouped_linear(x, self.shrink, offsets, out=low)
        for ranks, outputs, weight in self.expansions:
            own = y[:, outputs]
            ops.grouped_linear(low[:, ranks], weight, offsets, scale=scale, residual=own, out=own)
