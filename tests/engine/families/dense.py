"""SmolLM3, OLMo, Phi, Gemma 4 and Muse Glimmer."""

import json

import torch

from ..tiny import edit_tensors

LOCAL, GLOBAL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128, "attention_factor": 1.3}
GEMMA4 = {
    "sliding_window": 21,
    "layer_types": [LOCAL, GLOBAL],
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 300.0},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 9000.0},
    },
}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

FAMILIES = {
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21, "pad_token_id": None},
    "olmo3": {
        "sliding_window": 21,
        "layer_types": [LOCAL, GLOBAL],
        "rope_parameters": {LOCAL: {"rope_type": "default", "rope_theta": 5e3}, GLOBAL: YARN | {"rope_theta": 5e3}},
    },
    # As Phi-4-mini, whose window is longer than its context. The tests stay within the original context.
    "phi3": {
        "hidden_size": 192,
        "initializer_range": 0.08,
        "pad_token_id": None,
        "tie_word_embeddings": True,
        "sliding_window": 262144,
        "original_max_position_embeddings": 256,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + pair / 10 for pair in range(12)],
            "long_factor": [1 + pair for pair in range(12)],
        },
    },
    # As E2B. Neither type of layer reads its first, or its neighbour.
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 331,
    },
    "gemma4_text:experts": GEMMA4
    | K_IS_V
    | {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 37,
    },
    "muse_glimmer_text": {
        "sliding_window": 21,
        "final_logit_softcapping": 3.0,
        "output_multiplier": 0.7,
        "post_norm_eps": 0.01,
    },
}

_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

WRAPPERS = {
    "gemma4_text": {
        "model_type": "gemma4",
        "vision_config": _TOWER
        | {
            "intermediate_size": 16,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 4,
            "patch_size": 2,
        },
        "audio_config": _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [8, 4]},
    },
    "muse_glimmer_text": {
        "model_type": "muse_glimmer",
        "out_hidden_size": 16,
        "projector_hidden_size": 4,
        "vision_config": _TOWER
        | {"hidden_size": 8, "intermediate_size": 4, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    },
}


def as_published(folder):
    """Gives the tiny "gemma4_text" the form of Google's checkpoints, which transformers no longer writes.

    Those have keys for the global layers, and weights for keys and values in the layers that compute none.
    """

    def add_spare_weights(tensors):
        for reader, source in ((3, 2), (4, 1)):
            for part in ("k_proj", "v_proj", "k_norm"):
                name = f"model.layers.{{}}.self_attn.{part}.weight".format
                tensors[name(reader)] = torch.ones_like(tensors[name(source)])

    edit_tensors(folder, add_spare_weights)
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    (folder / "config.json").write_text(
        json.dumps(config | {"global_head_dim": 64, "num_global_key_value_heads": None})
    )
    return folder
