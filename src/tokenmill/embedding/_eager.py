"""Keeps `torch.compile` out of code that works on hash tables.

`eager` is `torch.compiler.disable`, except that it imports Dynamo, which takes seconds, only at the first call.
"""

from torch._compile import _disable_dynamo as eager

__all__ = ["eager"]
