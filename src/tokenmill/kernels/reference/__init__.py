"""Each operator in plain PyTorch: the specification of the kernels, and the path for devices that have none.

Every backend's functions take checked arguments, with leading dimensions flattened, and write into `out`.
"""

from .activation import activate
from .attention import merge_attention, paged_attention
from .cache import read_cache, rope_and_store
from .drafts import limit_thinking, propose_ngrams, verify_drafts
from .embedding import embedding
from .experts import combine_experts, route, sort_by_expert
from .hadamard import hadamard
from .matmul import linear
from .move import copy_pages, move_rows, preload
from .norm import normalize
from .quantize import quantize, quantize_rows, quantize_weight, repack_weight
from .recurrent import causal_conv, gated_recurrence, selective_scan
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
