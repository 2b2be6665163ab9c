"""What the mixers that carry a state from step to step share."""

import abc
from collections.abc import Sequence
from typing import Any

import torch

from .. import ops
from ..cache import ForwardBatch, StateSlots


class RecurrentSpec:
    """The base of their specs. Such a state cannot be cut back, so a draft model may not have one."""


class RecurrentMixer(abc.ABC):
    """The base of the mixers. The part of each that updates the state can run again, without the projections."""

    @abc.abstractmethod
    def recur(self, inputs: Sequence[torch.Tensor], batch: ForwardBatch, cache: StateSlots) -> torch.Tensor:
        """Updates the state, and returns each token's output. It may overwrite the `inputs`, each [tokens, width]."""

    def advance(self, inputs: Sequence[torch.Tensor], batch: ForwardBatch, cache: StateSlots) -> torch.Tensor:
        """Does `recur`, and in a step with drafts first writes the inputs to the journal."""
        if len(batch.journal_rows):
            for journal, given in zip(cache.journal, inputs, strict=True):
                ops.set_rows(journal, given, batch.journal_rows)
        return self.recur(inputs, batch, cache)

    def accept(self, batch: ForwardBatch, cache: StateSlots) -> None:
        """Updates the state from the batch's rows of the journal."""
        self.recur([ops.get_rows(journal, batch.journal_rows) for journal in cache.journal], batch, cache)


def carrying(states: torch.Tensor, batch: ForwardBatch) -> dict[str, Any]:
    """Returns the arguments with which a recurrent operator updates the batch's slots of `states` in place."""
    where = {"starts": batch.query_starts, "slots": batch.state_slots, "fresh": batch.fresh}
    return where | {"state": states, "state_out": states}


def own_elements(*parts: tuple[int, range | slice, int]) -> torch.Tensor:
    """Returns indices into consecutive parts, each given as its number of units, those wanted, and a unit's size."""
    everything = torch.arange(sum(units * size for units, _, size in parts))
    pieces = everything.split_with_sizes([units * size for units, _, size in parts])
    return torch.cat([at[own.start * size : own.stop * size] for at, (_, own, size) in zip(pieces, parts, strict=True)])
