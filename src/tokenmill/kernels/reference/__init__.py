"""Each operator in plain PyTorch: the specification of the kernels, and the path for devices that have none.

Every backend's functions take checked arguments, with leading dimensions flattened, and write into `out`.
"""

from .attention import merge_attention, paged_attention
from .embedding import embedding
from .matmul import linear
from .norm import rms_norm
from .quantize import quantize, quantize_rows, quantize_weight
from .rope import rope_and_store
from .sampling import sample, token_logprobs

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
