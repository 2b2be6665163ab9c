"""Llama, Mixtral, Qwen 2 and 3, Gemma 3, DeepSeek, Llama 4 and ERNIE."""

from ...engine.families import FAMILIES
from ..twin import QUANTIZABLE, Twin

_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
_GEMMA = {
    "num_hidden_layers": 7,
    "sliding_window": 19,
    "query_pre_attn_scalar": 32,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
_V2_ROPE = FAMILIES["deepseek_v2"]["rope_parameters"] | {"mscale": 0.707, "mscale_all_dim": 0.707}
# Published configs name the gating, and the converter copies it only from there.
_DEEPSEEK_V3 = FAMILIES["deepseek_v3"] | {"attention_bias": False, "scoring_func": "sigmoid"}
# The keys' half is quantised transposed, so it stays exact only where each of its columns happens to hold a 127.
_LATENTS_OF_32 = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
_SMALL_EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 32, "num_key_value_heads": 4}
# A file has no keys for the chunks and the scales of queries, so they keep the published values.
_LLAMA4 = {
    "num_hidden_layers": 4,
    "num_local_experts": 3,
    "intermediate_size": 37,
    "intermediate_size_mlp": 109,
    "interleave_moe_layer_step": 2,
    "rope_parameters": _LLAMA3,
}

TWINS = {
    "llama3": Twin("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama-fused": Twin("llama", {"attention_bias": True, "mlp_bias": True}, ("--fuse-qkv",)),
    "mixtral-q8_0": Twin("mixtral", QUANTIZABLE | {"num_local_experts": 3}, ("--fuse-qkv", "--outtype", "q8_0")),
    "qwen2-yarn": Twin("qwen2", {"rope_parameters": _YARN}),
    "qwen3": Twin("qwen3"),
    "qwen2moe": Twin("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 43}),
    "qwen3moe": Twin("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma3": Twin("gemma3_text", _GEMMA),
    "deepseek-v2": Twin("deepseek_v2", FAMILIES["deepseek_v2"] | {"rope_parameters": _V2_ROPE}),
    "deepseek-v3": Twin("deepseek_v3", _DEEPSEEK_V3),
    "deepseek-v3-q8_0": Twin(
        "deepseek_v3",
        _DEEPSEEK_V3 | QUANTIZABLE | _LATENTS_OF_32 | _SMALL_EXPERTS,
        ("--outtype", "q8_0"),
        exhaustive=True,
    ),
    "llama4": Twin("llama4_text", _LLAMA4),
    "ernie": Twin("ernie4_5", {"use_bias": True}),
    "ernie-moe": Twin("ernie4_5_moe", FAMILIES["ernie4_5_moe"]),
}
