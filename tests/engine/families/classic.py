"""Mistral, Qwen 2 and 3, Gemma 3, ERNIE, Granite MoE, Llama 4 and DeepSeek."""

_YARN = {
    "rope_type": "yarn",
    "factor": 40.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "rope_theta": 1e4,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 37}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 43}
_SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 12,
    "head_dim": 12,
    "qk_nope_head_dim": 18,
    "v_head_dim": 22,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "rope_parameters": _YARN,
    "max_position_embeddings": 2560,
}

FAMILIES = {
    "mistral": {"sliding_window": 21},
    "qwen2": _SLIDING,
    "qwen3": _SLIDING | {"attention_bias": True},
    "gemma3_text": {
        "sliding_window": 21,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 20,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "ernie4_5": {"use_bias": True},
    "mixtral": {"num_local_experts": 5, "sliding_window": 21},
    "granitemoe": {
        "num_local_experts": 5,
        "head_dim": 12,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "qwen2_moe": _QWEN_EXPERTS | _SLIDING | {"mlp_only_layers": [0]},
    "qwen3_moe": _QWEN_EXPERTS | _SLIDING | {"norm_topk_prob": True, "decoder_sparse_step": 2},
    "ernie4_5_moe": {"moe_num_experts": 5, "moe_k": 2, "moe_intermediate_size": 37},
    "llama4_text": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 37,
        "intermediate_size_mlp": 109,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 24,
        "floor_scale": 10,
        "attn_scale": 0.4,
    },
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 26, "attention_bias": True},
    "qwen3_next": _QWEN_EXPERTS
    | {
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 12,
        "linear_value_head_dim": 18,
    },
}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

WRAPPERS = {
    "gemma3_text": {
        "model_type": "gemma3",
        "text_config": {"final_logit_softcapping": None},
        "vision_config": _VISION | {"image_size": 32, "patch_size": 2},
    },
    "llama4_text": {
        "model_type": "llama4",
        "vision_config": _VISION
        | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
}
