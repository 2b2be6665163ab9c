"""Matmul. One kernel serves every format of weights and activations, dense or as a grouped GEMM over experts."""

from .launch import linear

__all__ = ["linear"]
