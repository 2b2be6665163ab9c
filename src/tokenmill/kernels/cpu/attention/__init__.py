"""Attention over a paged cache, for prefill and decode alike.

Keys are cut into blocks at fixed absolute positions. Each block gives a query an independent *partial*: the largest
score, the sum of weights and the weighted sum of values. A query's partials are folded in order of position. Whether
one thread does that as it goes, or a long context is split among threads and folded afterwards, the arithmetic is the
same, and so are the bits.
"""

from .launch import paged_attention
from .merge import merge_attention

__all__ = ["merge_attention", "paged_attention"]
