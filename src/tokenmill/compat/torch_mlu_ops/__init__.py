"""The functions of torch_mlu_ops 1.3.2 and some of later versions, as adapters over `tokenmill.ops`.

Switch with `import tokenmill.compat.torch_mlu_ops as tmo`; see docs/torch_mlu_ops.md.
"""

from ._all_reduce import flash_attn_sq_mm_allreduce, matmul_allreduce, smooth_quant_matmul_allreduce
from ._attention import (
    flash_attention,
    single_query_cached_kv_attn,
    single_query_mixed_cached_kv_attn,
    update_out_and_lse,
)
from ._blocks import copy_blocks, copy_blocks_out_of_place, swap_blocks
from ._cache_reads import dequant_from_linear_cache, dequant_from_paged_cache
from ._cache_writes import (
    offline_quant_to_linear_cache,
    offline_quant_to_paged_cache,
    quant_to_linear_cache,
    quant_to_paged_cache,
    reshape_linear_cache,
    reshape_paged_cache,
)
from ._dense import attention_project, ffn, fused_norm_attention_project, fused_norm_residual_ffn
from ._experts import (
    fused_moe,
    moe_active,
    moe_combine_result,
    moe_expand_input,
    moe_quantize,
)
from ._matmul import (
    batch_matmul,
    group_gemm,
    matmul,
    preload,
    scaled_matmul,
    smooth_quant_group_gemm,
    smooth_quant_matmul,
    weight_only_quant_matmul,
)
from ._rotary import apply_rotary, fused_rope
from ._routing import moe_cast_gating, moe_gen_idx, moe_sigmoid_topk, moe_softmax_topk
from ._rows import active, fused_layer_norm, fused_rms_norm, per_token_smooth_quantize, quantize, scaled_quantize

__all__ = [
    "active",
    "apply_rotary",
    "attention_project",
    "batch_matmul",
    "copy_blocks",
    "copy_blocks_out_of_place",
    "dequant_from_linear_cache",
    "dequant_from_paged_cache",
    "ffn",
    "flash_attention",
    "flash_attn_sq_mm_allreduce",
    "fused_layer_norm",
    "fused_moe",
    "fused_norm_attention_project",
    "fused_norm_residual_ffn",
    "fused_rms_norm",
    "fused_rope",
    "group_gemm",
    "matmul",
    "matmul_allreduce",
    "moe_active",
    "moe_cast_gating",
    "moe_combine_result",
    "moe_expand_input",
    "moe_gen_idx",
    "moe_quantize",
    "moe_sigmoid_topk",
    "moe_softmax_topk",
    "offline_quant_to_linear_cache",
    "offline_quant_to_paged_cache",
    "per_token_smooth_quantize",
    "preload",
    "quant_to_linear_cache",
    "quant_to_paged_cache",
    "quantize",
    "reshape_linear_cache",
    "reshape_paged_cache",
    "scaled_matmul",
    "scaled_quantize",
    "single_query_cached_kv_attn",
    "single_query_mixed_cached_kv_attn",
    "smooth_quant_group_gemm",
    "smooth_quant_matmul",
    "smooth_quant_matmul_allreduce",
    "swap_blocks",
    "update_out_and_lse",
    "weight_only_quant_matmul",
]
