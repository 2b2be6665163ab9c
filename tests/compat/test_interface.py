import inspect
import re

import pytest
import torch

import tokenmill.compat.torch_mlu_ops as tmo
from tokenmill import ops

from . import test_attention, test_caches, test_experts, test_products, test_rotary, test_rows

_LISTING = """
active(input, act_mode, is_gated, active_coef=1.0)
apply_rotary(input, sin_cache, cos_cache, position_ids, cu_seqlens, interleaved, discrete, dynamic_ntk, max_seqlen)
attention_project(input, weight, bias=None, residual=None, alpha=1.0, beta=1.0)
batch_matmul(a, b, c=None, alpha=1.0, beta=0.0, a_scale=1.0, b_scale=1.0, trans_a=False, trans_b=True)
copy_blocks(k_caches, v_caches, block_mapping)
copy_blocks_out_of_place(k_caches, v_caches, block_mapping)
dequant_from_linear_cache(key, value, key_cache, value_cache, key_cache_quant_scale, value_cache_quant_scale,
    context_lengths, max_context_len, context_seq_offset, cache_bs_id, cache_seq_offset, quant_mode=0, quant_bit=8)
dequant_from_paged_cache(key, value, key_cache, value_cache, key_cache_quant_scale, value_cache_quant_scale,
    context_lengths, max_context_len, context_seq_offset, block_tables, quant_mode=0, quant_bit=8)
ffn(input, up_fc_weight, up_fc_bias, down_proj_weight, down_proj_bias, gate_up_proj_weight, gate_up_proj_bias,
    act_mode)
flash_attention(q, k, v, out, cu_seq_lens_q, cu_seq_lens_kv, alibi_slope, attn_bias, max_seq_len_q, max_seq_len_kv,
    softmax_scale, is_causal, window_size_left=-1, window_size_right=-1, compute_dtype=torch.float32,
    return_lse=False, block_tables=None, k_cache_quant_scale=None, v_cache_quant_scale=None, q_quant_scale=None,
    out_quant_scale=None, out_dtype=torch.float16)
flash_attn_sq_mm_allreduce(cncl_comm, q, k, v, cu_seq_lens_q, cu_seq_lens_kv, alibi_slope, attn_bias, smooth, weight,
    weight_scale, bias, max_seq_len_q, max_seq_len_kv, softmax_scale, is_causal, window_size_left=-1,
    window_size_right=-1, compute_dtype=torch.float32, block_seq=0)
fused_layer_norm(x, residual, gamma, beta, bias, eps, store_output_before_norm, quant_scale=None, out=None,
    dynamic_quant=False)
fused_moe(hidden_states, gating_output, w1, w2, bias1, bias2, residual, input_smooth, act_smooth, w1_scale, w2_scale,
    topk, renormalize, gated, act_mode, start_expert_id=0, block_n=0, cncl_comm=0, w1_quant_flag=None,
    w2_quant_flag=None)
fused_norm_attention_project(input, q_weight, q_bias, k_weight, k_bias, v_weight, v_bias, norm_weight, norm_bias, eps,
    out_layout='nthc', head_size=1, norm_out=False)
fused_norm_residual_ffn(input, up_fc_weight, up_fc_bias, down_proj_weight, down_proj_bias, gate_up_proj_weight,
    gate_up_proj_bias, layernorm_weight, layernorm_bias, eps, act_mode, residual_is, alpha=1.0, beta=1.0)
fused_rms_norm(x, residual, gamma, beta, bias, eps, store_output_before_norm, quant_scale=None, out=None,
    dynamic_quant=False)
fused_rope(qkv, k_cache_hp, v_cache_hp, sin_cache, cos_cache, position_id, gamma, beta, k_cache_lp=None,
    v_cache_lp=None, cache_bs_id_hp=None, cache_seq_offsets_hp=None, cache_bs_id_lp=None, cache_seq_offsets_lp=None,
    k_scale_hp=None, v_scale_hp=None, k_scale_lp=None, v_scale_lp=None, slot_mapping_hp=None, slot_mapping_lp=None,
    eps=1e-05)
group_gemm(a, b, m_list, expand_idx, c, alpha, beta, max_m=None, bias=None, max_in_group_list=None, trans_a=False,
    trans_b=True)
matmul(a, b, bias=None, c=None, act_mode='none', alpha=1.0, beta=0.0, fast_act=True, approximate=True, dtype=None,
    a_scale=1.0, b_scale=1.0, trans_a=False, trans_b=True)
matmul_allreduce(cncl_comm, a, b, bias=None, c=None, alpha=1.0, beta=0.0, block_m=0)
moe_active(input, act_mode, is_gated, output=None, bias=None, cusum_token_count=None, start_expert_id=0,
    expert_size=0)
moe_cast_gating(input, weight)
moe_combine_result(input, reduce_weight, gather_ids, residual, cusum_token_count, start_expert_id, expert_size,
    bias=None, output=None)
moe_expand_input(input, gather_idx, cusum_token_count=None, start_expert_id=0, expert_size=0)
moe_gen_idx(expert_id, expert_num)
moe_quantize(x, smooth, zero=None, token_count=None, gather_index=None, gather_index_start_position=None, output=None,
    output_scale=None, dynamic_quant=True, act_mode='none', active_coef=1.0, is_gated=False, quant_type=torch.int8)
moe_sigmoid_topk(input, topk, normalize=False, num_expert_group=-1, topk_group=0, route_scale=1.0, score_bias=None,
    reduce_weight=None, expert_id=None)
moe_softmax_topk(input, topk, normalize=False, num_expert_group=-1, topk_group=0, mask=None, normed_by='topk_logit',
    route_scale=1.0, reduce_weight=None, expert_id=None)
offline_quant_to_linear_cache(key, value, key_cache, value_cache, key_cache_quant_scale, value_cache_quant_scale,
    context_lengths, max_context_len, quant_mode, packed, context_seq_offset, cache_bs_id, cache_seqlen_offset)
offline_quant_to_paged_cache(k, v, k_cache_scale, v_cache_scale, slot_mapping, k_cache, v_cache)
per_token_smooth_quantize(x, smooth, zero=None, token_count=None, act_mode='none', active_coef=1.0, is_gated=False)
preload(weight, size)
quant_to_linear_cache(key, value, key_cache, value_cache, key_cache_quant_scale, value_cache_quant_scale,
    context_lengths, max_context_len, packed, context_seq_offset, cache_bs_id, cache_seqlen_offset, quant_bit=8)
quant_to_paged_cache(k, v, k_cache, v_cache, k_cache_quant_scale, v_cache_quant_scale, slot_mapping)
quantize(x, scale, zero=None)
reshape_linear_cache(key, value, key_cache, value_cache, context_lengths, max_context_len, packed, context_seq_offset,
    cache_bs_id, cache_seqlen_offset)
reshape_paged_cache(k, v, k_cache, v_cache, slot_mapping)
scaled_matmul(a, b, a_scale, b_scale, output_dtype, bias=None, c=None, act_mode='none', quant_bit_size=8, alpha=1.0,
    beta=1.0, use_hp_active=False)
scaled_quantize(input, scale=None, zero=None, scale_ub=None, quant_type=torch.int8, quant_mode='dynamic_per_token')
single_query_cached_kv_attn(q, k_cache, v_cache, out, block_tables, context_lens, k_cache_quant_scale,
    v_cache_quant_scale, alibi_slopes, max_context_len, windows_size_left, windows_size_right, softmax_scale,
    return_lse=False, kv_cache_quant_bit_size=-1, q_quant_scale=None, head_size_v=-1, compute_dtype=torch.float32,
    mask=None)
single_query_mixed_cached_kv_attn(q, k_cache_lp, v_cache_lp, k_cache_hp, v_cache_hp, out, block_tables_lp,
    block_tables_hp, context_lens_lp, context_lens_hp, k_cache_quant_scale_lp, v_cache_quant_scale_lp,
    k_cache_quant_scale_hp, v_cache_quant_scale_hp, alibi_slopes, max_contxt_len_lp, max_contxt_len_hp, softmax_scale,
    return_lse=False, kv_cache_quant_bit_size_lp=-1, kv_cache_quant_bit_size_hp=-1)
smooth_quant_group_gemm(a, b, m_list, expand_idx, c, alpha, beta, a_scale, b_scale, dtype, max_m=None, bias=None,
    quant_flag=None, d=None)
smooth_quant_matmul(a, a_scale, b, b_scale, dtype, bias=None, c=None, act_mode='none', alpha=1.0, beta=1.0,
    use_hp_active=False, output=None)
smooth_quant_matmul_allreduce(cncl_comm, a, a_scale, b, b_scale, dtype, bias=None, c=None, alpha=1.0, beta=1.0,
    block_m=0)
swap_blocks(dst, src, block_mapping)
update_out_and_lse(out, lse, block_out, block_lse, seq_offsets=None, cu_seqs=None, block_cu_seqs=None)
weight_only_quant_matmul(a, b, scale, zero=None, bias=None, c=None, act_mode='none', quant_bit_size=8, alpha=1.0,
    beta=1.0, use_hp_active=False)
"""
SIGNATURES = dict(re.findall(r"(\w+)\((.*?)\)", " ".join(_LISTING.split())))


def test_exports():
    assert sorted(tmo.__all__) == sorted(SIGNATURES)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(tmo, name)).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        (test_rows.test_norm_quantises_dynamically, [64]),
        (test_rotary.test_fused_rope_fills_a_mixed_cache, []),
        (test_caches.test_quant_to_linear_cache, [False, 4, 2]),
        (test_caches.test_dequant_from_paged_cache, [1]),
        (test_attention.test_flash_attention_packed, [True]),
        (test_attention.test_mixed_attention_applies_alibi_to_each_part, []),
        (test_products.test_group_gemm, []),
        (test_experts.test_moe_combine_result_reads_local_rows, []),
        (test_experts.test_fused_moe_quantised, ["mixed"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_on_the_reference_path(test, arguments):
    with ops.use_reference():
        test(torch.bfloat16, *arguments)
