"""Matmul (GEMM and GEMV): one skeleton for every weight format, with a fused bias, activation, gate and residual."""

from .launch import linear
from .unpacked import repack_weight

__all__ = ["linear", "repack_weight"]
