"""The rows that a step of a mixture of experts works on."""

import torch

from ...formats import Routing


def routed_rows(routing: Routing, count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the output rows that belong to an expert, their input rows, and their experts."""
    rows = torch.arange(count, device=device)
    experts = torch.zeros_like(rows)
    if routing.offsets is not None:
        rows = rows[(routing.offsets[0] <= rows) & (rows < routing.offsets[-1])]
        experts = (routing.offsets[1:] <= rows[:, None]).sum(1)
    return rows, rows if routing.sources is None else routing.sources[rows], experts


def of_experts(vectors: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return vectors if vectors.ndim == 1 else vectors[experts]
