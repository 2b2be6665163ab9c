"""The Hadamard transform."""

import torch

from ...formats.paley import paley_matrix
from .precision import upcast


def hadamard(x: torch.Tensor, order: int, run: int, scale: float, out: torch.Tensor) -> None:
    y = upcast(x)
    for distance in (1 << bit for bit in range(run.bit_length() - 1)):
        low, high = y.reshape(-1, 2, distance).unbind(1)
        y = torch.stack([low + high, low - high], 1)
    if order > 1:
        y = paley_matrix(order).to(y) @ y.reshape(-1, order, run)
    out.copy_(scale * y.reshape(x.shape))
