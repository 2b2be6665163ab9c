"""The CPU backend. Each function has the signature of its namesake in `kernels.reference`."""

from .activation import activate
from .attention import merge_attention, paged_attention
from .cache import read_cache, rope_and_store
from .convolution import causal_conv
from .drafts import limit_thinking, propose_ngrams, verify_drafts
from .embedding import embedding
from .experts import combine_experts, route, sort_by_expert
from .hadamard import hadamard
from .matmul import linear, repack_weight
from .move import copy_pages, move_rows, preload
from .norm import normalize
from .quantize import quantize, quantize_rows
from .quantize_weight import quantize_weight
from .recurrence import gated_recurrence, selective_scan
from .reorder import reorder
from .sampling import sample, token_logprobs
from .search import search_codes

__all__ = [
    "activate",
    "causal_conv",
    "combine_experts",
    "copy_pages",
    "embedding",
    "gated_recurrence",
    "hadamard",
    "limit_thinking",
    "linear",
    "merge_attention",
    "move_rows",
    "normalize",
    "paged_attention",
    "preload",
    "propose_ngrams",
    "quantize",
    "quantize_rows",
    "quantize_weight",
    "read_cache",
    "reorder",
    "repack_weight",
    "rope_and_store",
    "route",
    "sample",
    "search_codes",
    "selective_scan",
    "sort_by_expert",
    "token_logprobs",
    "verify_drafts",
]
