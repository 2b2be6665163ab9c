"""Llama, Mixtral, Qwen 2 and 3, and Gemma 3."""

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

TWINS = {
    "llama3": Twin("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama-fused": Twin("llama", {"attention_bias": True, "mlp_bias": True}, ("--fuse-qkv",)),
    "mixtral-q8_0": Twin("mixtral", QUANTIZABLE | {"num_local_experts": 3}, ("--fuse-qkv", "--outtype", "q8_0")),
    "qwen2-yarn": Twin("qwen2", {"rope_parameters": _YARN}),
    "qwen3": Twin("qwen3"),
    "qwen2moe": Twin("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 43}),
    "qwen3moe": Twin("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma3": Twin("gemma3_text", _GEMMA),
}
