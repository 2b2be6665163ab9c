"""The precision in which references compute."""

import torch

from ...formats import Matrix, QuantizedRows


def wide(x: Matrix | QuantizedRows) -> torch.Tensor:
    """Float64 on the CPU, where references judge the kernels. Float32 elsewhere, where they stand in for them."""
    dtype = torch.float64 if x.device.type == "cpu" else torch.float32
    return x.to(dtype) if isinstance(x, torch.Tensor) else x.dequantize(dtype)
