"""What the mixers that carry a state from step to step share."""

from typing import Any

import torch

from ..cache import ForwardBatch


class RecurrentSpec:
    """The base of their specs. Such a state cannot be cut back, so a draft model may not have one."""


def carrying(states: torch.Tensor, batch: ForwardBatch) -> dict[str, Any]:
    """Returns the arguments with which a recurrent operator updates the batch's slots of `states` in place."""
    where = {"starts": batch.query_starts, "slots": batch.state_slots, "fresh": batch.fresh}
    return where | {"state": states, "state_out": states}


def own_elements(*parts: tuple[int, range | slice, int]) -> torch.Tensor:
    """Returns indices into consecutive parts, each given as its number of units, those wanted, and a unit's size."""
    everything = torch.arange(sum(units * size for units, _, size in parts))
    pieces = everything.split_with_sizes([units * size for units, _, size in parts])
    return torch.cat([at[own.start * size : own.stop * size] for at, (_, own, size) in zip(pieces, parts, strict=True)])
