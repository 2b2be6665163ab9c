"""Paged FlashAttention with split-K. One kernel serves prefill, decode and MLA, from caches of any precision."""

from .launch import paged_attention
from .merge import merge_attention

__all__ = ["merge_attention", "paged_attention"]
