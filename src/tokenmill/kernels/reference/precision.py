"""The precision in which references compute."""

import torch

from ...formats import Matrix, QuantizedRows


def upcast(x: Matrix | QuantizedRows) -> torch.Tensor:
    """Returns the values as float64 on the CPU, where references judge kernels, and as float32 elsewhere."""
    dtype = torch.float64 if x.device.type == "cpu" else torch.float32
    return x.to(dtype) if isinstance(x, torch.Tensor) else x.dequantize(dtype)
