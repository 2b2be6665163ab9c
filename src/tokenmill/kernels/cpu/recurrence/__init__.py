"""Gated linear attention, the gated delta rule and Mamba2's scan. They differ in what a token writes into the state.

The columns of a head's state [key size, value size] do not depend on each other, so a tile of them stays in the L1
cache while a block of tokens passes. `schedule` divides the work, `staging` turns tokens into the float32 records that
`layout` describes, and `stepwise` and `chunked` are the two orders of arithmetic.
"""

from .schedule import gated_recurrence, selective_scan

__all__ = ["gated_recurrence", "selective_scan"]
