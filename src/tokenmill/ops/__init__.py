"""Fused operators for inference. The tensors' device picks the backend; see docs/operators.md.

Arguments are checked before anything is written. Results carry no gradient.
"""

from ..formats import PackedWeight, QuantizedRows
from ._attention import merge_attention, paged_attention
from ._dispatch import use_reference
from ._linear import embedding, linear, pack_weight
from ._norm import rms_norm
from ._quantize import quantize, quantize_rows
from ._rope import rope, rope_tables, rope_write_kv, write_kv
from ._sampling import Penalties, sample, token_logprobs

__all__ = [
    "PackedWeight",
    "Penalties",
    "QuantizedRows",
    "embedding",
    "linear",
    "merge_attention",
    "pack_weight",
    "paged_attention",
    "quantize",
    "quantize_rows",
    "rms_norm",
    "rope",
    "rope_tables",
    "rope_write_kv",
    "sample",
    "token_logprobs",
    "use_reference",
    "write_kv",
]
