"""The Hadamard matrices whose order is no power of two."""

import functools

import numpy as np
import torch


@functools.cache
def paley_matrix(order: int) -> torch.Tensor:
    """Returns Paley's second construction in float32, for order 2(q + 1) with q a prime of the form 4n + 1."""
    q = order // 2 - 1
    legendre = np.array([0] + [1 if pow(n, (q - 1) // 2, q) == 1 else -1 for n in range(1, q)])
    conference = 1 - np.eye(q + 1)
    identity = np.eye(q + 1)
    conference[1:, 1:] = legendre[(np.arange(q) - np.arange(q)[:, None]) % q]
    blocks = [[conference + identity, conference - identity], [conference - identity, -conference - identity]]
    return torch.from_numpy(np.block(blocks).astype(np.float32))
