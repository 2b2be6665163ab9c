"""Fused operators for inference. The tensors' device picks the backend; see docs/operators.md.

Arguments are checked before anything is written. Results carry no gradient.
"""

from ..formats import Norm, PackedExperts, PackedWeight, QuantizedRows, QuantizedTensor
from ._activation import activate
from ._attention import attention, merge_attention, mla_attention, paged_attention
from ._blocks import feed_forward, project
from ._cache import copy_pages, read_cache, rope, rope_write_kv, write_kv
from ._dispatch import use_reference
from ._experts import fused_moe, grouped_linear, mul_mat_id
from ._hadamard import hadamard
from ._linear import linear, matmul
from ._norm import layer_norm, rms_norm
from ._quantize import dequantize, quantize, quantize_groups, quantize_rows
from ._rope_tables import rope_tables
from ._routing import combine_experts, route, sort_by_expert
from ._rows import acc, embedding, get_rows, set, set_rows
from ._sampling import Penalties, sample, token_logprobs
from ._weights import pack_experts, pack_weight, preload

__all__ = [
    "Norm",
    "PackedExperts",
    "PackedWeight",
    "Penalties",
    "QuantizedRows",
    "QuantizedTensor",
    "acc",
    "activate",
    "attention",
    "combine_experts",
    "copy_pages",
    "dequantize",
    "embedding",
    "feed_forward",
    "fused_moe",
    "get_rows",
    "grouped_linear",
    "hadamard",
    "layer_norm",
    "linear",
    "matmul",
    "merge_attention",
    "mla_attention",
    "mul_mat_id",
    "pack_experts",
    "pack_weight",
    "paged_attention",
    "preload",
    "project",
    "quantize",
    "quantize_groups",
    "quantize_rows",
    "read_cache",
    "rms_norm",
    "rope",
    "rope_tables",
    "rope_write_kv",
    "route",
    "sample",
    "set",
    "set_rows",
    "sort_by_expert",
    "token_logprobs",
    "use_reference",
    "write_kv",
]
