"""Paged attention for prefill and decode: FlashAttention's online softmax, with flash decoding (split-K).

Keys are cut into blocks at fixed absolute positions. Each block gives a query an independent *partial*: the maximum
score, the sum of exp(score - maximum), and the unnormalised P·V. A query's partials are merged in order of position.
Whether one thread merges them as it goes, or a long context is split among threads and merged afterwards, the
arithmetic is the same, and so are the bits. Nor do they change where sequences attend to a shared prefix together.

No value before a query tile's sliding window or chunk is read, so the pages that held those may be freed.
"""

from .launch import paged_attention
from .merge import merge_attention

__all__ = ["merge_attention", "paged_attention"]
