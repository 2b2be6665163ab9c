"""Matrix products. One kernel serves every format of weights and inputs, alone or grouped by expert."""

from .launch import linear

__all__ = ["linear"]
