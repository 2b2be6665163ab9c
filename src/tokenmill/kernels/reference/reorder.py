"""Permutes the values within rows, for weights that were quantised in activation order (GPTQ's act-order)."""

import torch

from ...formats import Routing
from .routing import of_experts, routed_rows


def reorder(x: torch.Tensor, order: torch.Tensor, routing: Routing, out: torch.Tensor) -> None:
    rows, sources, experts = routed_rows(routing, len(out), x.device)
    out[rows] = x[sources[:, None], of_experts(order, experts)]
