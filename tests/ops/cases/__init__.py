"""The table of calls on which kernels must agree with their references.

A builder takes a `Draw` and a dtype, and returns keyword arguments. Only sizes, strides and values are random, so a
case compiles once.
"""

from . import attention, caches, drafts, elementwise, experts, products, recurrent, rows
from .attention import paged
from .draw import BF16, DTYPES, F8, F16, F32, Case, Draw
from .products import FORMATS, coded_weight

_FAMILIES = products, rows, elementwise, experts, caches, attention, recurrent, drafts
CASES = [case for family in _FAMILIES for case in family.CASES]

__all__ = ["BF16", "CASES", "DTYPES", "F8", "F16", "F32", "FORMATS", "Case", "Draw", "coded_weight", "paged"]
