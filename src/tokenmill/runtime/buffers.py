"""Static input buffers, through which the host passes what changes to a recorded step or a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .devices import is_gpu
from .memory import large_zeros


class StaticBuffer:
    """A buffer that the host fills as an `array`, and a step reads as a `tensor`. On the CPU they are one."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.host = large_zeros(shape, dtype)
        self.array = self.host.numpy()
        self.tensor = large_zeros(shape, dtype, device) if is_gpu(device) else self.host

    def corner(self, *extents: int) -> np.ndarray:
        return self.array[tuple(map(slice, extents))]

    def send(self, *extents: int) -> None:
        """Copies the top left corner to the device. The host's memory is not pinned, so it may be rewritten at once."""
        if self.tensor is not self.host:
            corner: Any = tuple(map(slice, extents))
            self.tensor[corner].copy_(self.host[corner], non_blocking=True)
