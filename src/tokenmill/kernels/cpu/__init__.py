"""The CPU backend. Each function has the signature of its namesake in `kernels.reference`."""

from .attention import merge_attention, paged_attention
from .embedding import embedding
from .matmul import linear
from .norm import rms_norm
from .quantize import quantize, quantize_rows
from .rope import rope_and_store
from .sampling import sample, token_logprobs
from .weights import quantize_weight

__all__ = [
    "embedding",
    "linear",
    "merge_attention",
    "paged_attention",
    "quantize",
    "quantize_rows",
    "quantize_weight",
    "rms_norm",
    "rope_and_store",
    "sample",
    "token_logprobs",
]
