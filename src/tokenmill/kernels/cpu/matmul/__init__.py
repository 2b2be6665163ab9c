"""The matrix product: one skeleton for every weight format, with its bias, activation, gate and residual."""

from .launch import linear
from .loose import repack_weight
from .weights import quantize_weight

__all__ = ["linear", "quantize_weight", "repack_weight"]
