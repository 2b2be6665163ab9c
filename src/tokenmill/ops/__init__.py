"""Fused operators for inference. The tensors' device picks the backend; see docs/operators.md.

Arguments are checked before anything is written. Results carry no gradient.
"""

from ..formats import PackedExperts, PackedWeight, QuantizedRows
from ._activation import activate
from ._attention import merge_attention, paged_attention
from ._dispatch import use_reference
from ._experts import combine_experts, fused_moe, grouped_linear, pack_experts, route, sort_by_expert
from ._hadamard import hadamard
from ._linear import embedding, linear, pack_weight
from ._norm import layer_norm, rms_norm
from ._quantize import quantize, quantize_rows
from ._rope import rope, rope_tables, rope_write_kv, write_kv
from ._sampling import Penalties, sample, token_logprobs

__all__ = [
    "PackedExperts",
    "PackedWeight",
    "Penalties",
    "QuantizedRows",
    "activate",
    "combine_experts",
    "embedding",
    "fused_moe",
    "grouped_linear",
    "hadamard",
    "layer_norm",
    "linear",
    "merge_attention",
    "pack_experts",
    "pack_weight",
    "paged_attention",
    "quantize",
    "quantize_rows",
    "rms_norm",
    "rope",
    "rope_tables",
    "rope_write_kv",
    "route",
    "sample",
    "sort_by_expert",
    "token_logprobs",
    "use_reference",
    "write_kv",
]
