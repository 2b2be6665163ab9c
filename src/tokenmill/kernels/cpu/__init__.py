"""The CPU backend. Each function has the signature of its namesake in `kernels.reference`."""

from .activation import activate
from .attention import merge_attention, paged_attention
from .embedding import embedding
from .experts import combine_experts, route, sort_by_expert
from .hadamard import hadamard
from .matmul import linear
from .norm import normalize
from .quantize import quantize, quantize_rows
from .rope import rope_and_store
from .sampling import sample, token_logprobs
from .weights import quantize_weight

__all__ = [
    "activate",
    "combine_experts",
    "embedding",
    "hadamard",
    "linear",
    "merge_attention",
    "normalize",
    "paged_attention",
    "quantize",
    "quantize_rows",
    "quantize_weight",
    "rope_and_store",
    "route",
    "sample",
    "sort_by_expert",
    "token_logprobs",
]
