"""Fused operators for inference. The tensors' device picks the backend; see docs/operators.md.

Arguments are checked before anything is written. A backward pass through a kernel raises.
"""

from ..formats import Norm, PackedExperts, PackedWeight, QuantizedRows, QuantizedTensor
from ._activation import activate
from ._attention import attention, merge_attention, mla_attention, paged_attention
from ._blocks import feed_forward, project
from ._cache import copy_pages, read_cache, rope, rope_write_kv, write_kv
from ._collective import expert_parallel_moe, linear_all_reduce, ring_attention
from ._dispatch import use_reference
from ._drafts import limit_thinking, propose_ngrams, verify_drafts
from ._elementwise import add, cast, gather, mul
from ._experts import fused_moe, grouped_linear, mul_mat_id
from ._hadamard import hadamard
from ._linear import linear, matmul
from ._norm import layer_norm, rms_norm
from ._positions import advance_glm_positions, multimodal_positions, next_glm_positions
from ._quantize import dequantize, quantize, quantize_groups, quantize_rows
from ._recurrent import causal_conv, gated_delta_rule, gated_linear_attention, selective_scan
from ._rope_frequencies import rope_frequencies
from ._rope_tables import rope_tables, update_rope_tables
from ._routing import combine_experts, route, sort_by_expert
from ._rows import acc, embedding, get_rows, set, set_rows
from ._sampling import Penalties, sample, token_logprobs
from ._score_biases import alibi_slopes, causal_mask
from ._sequences import chunk_starts, split_starts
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
    "add",
    "advance_glm_positions",
    "alibi_slopes",
    "attention",
    "cast",
    "causal_conv",
    "causal_mask",
    "chunk_starts",
    "combine_experts",
    "copy_pages",
    "dequantize",
    "embedding",
    "expert_parallel_moe",
    "feed_forward",
    "fused_moe",
    "gated_delta_rule",
    "gated_linear_attention",
    "gather",
    "get_rows",
    "grouped_linear",
    "hadamard",
    "layer_norm",
    "limit_thinking",
    "linear",
    "linear_all_reduce",
    "matmul",
    "merge_attention",
    "mla_attention",
    "mul",
    "mul_mat_id",
    "multimodal_positions",
    "next_glm_positions",
    "pack_experts",
    "pack_weight",
    "paged_attention",
    "preload",
    "project",
    "propose_ngrams",
    "quantize",
    "quantize_groups",
    "quantize_rows",
    "read_cache",
    "ring_attention",
    "rms_norm",
    "rope",
    "rope_frequencies",
    "rope_tables",
    "rope_write_kv",
    "route",
    "sample",
    "selective_scan",
    "set",
    "set_rows",
    "sort_by_expert",
    "split_starts",
    "token_logprobs",
    "update_rope_tables",
    "use_reference",
    "verify_drafts",
    "write_kv",
]
