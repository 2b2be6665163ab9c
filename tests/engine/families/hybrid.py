"""Granite, LFM2 and Nemotron-H. Most have recurrent layers beside their attention."""

_MULTIPLIERS = {
    "head_dim": 12,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GRANITE_4 = _MULTIPLIERS | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 43,
    "mamba_n_heads": 6,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "head_dim": 12}
_NEMOTRON = {
    "mamba_num_heads": 6,
    "mamba_head_dim": 32,
    "ssm_state_size": 20,
    "chunk_size": 32,
    "moe_intermediate_size": 37,
    "moe_shared_expert_intermediate_size": 43,
    "routed_scaling_factor": 1.7,
}

FAMILIES = {
    "granite": _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _GRANITE_4 | {"num_local_experts": 5, "position_embedding_type": "nope"},
    "granitemoehybrid:dense": _GRANITE_4
    | {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
        "mamba_n_groups": 2,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "time_step_limit": [0.5, 1.5],
    },
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 20, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _LFM2
    | {
        "num_dense_layers": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 37,
        "routed_scaling_factor": 1.7,
    },
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M-*EM", "n_groups": 3, "n_routed_experts": 5},
    "nemotron_h:latent": _NEMOTRON
    | {
        "hybrid_override_pattern": "M*E",
        "n_groups": 2,
        "moe_latent_size": 40,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "mlp_bias": True,
        "use_bias": True,
    },
}
UNROTATED = ["granitemoehybrid", "nemotron_h", "nemotron_h:latent"]

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "lfm2": {"model_type": "lfm2_vl", "vision_config": _VISION, "projector_hidden_size": 16},
    "granite": {
        "model_type": "granite4_vision",
        "vision_config": _VISION | {"hidden_size": 64, "image_size": 32, "patch_size": 4},
        "qformer_config": {"intermediate_size": 16, "num_hidden_layers": 1},
        "downsample_rate": "2/4",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1],
    },
}
