"""Qwen3.5, Qwen3-VL, GLM, Ministral 3 and Mistral 4. They have the sizes of the families that they extend."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..tiny import edit_tensors
from .classic import FAMILIES as _CLASSIC

MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault("mistral4", "Mistral4ForCausalLM")  # AutoModelForCausalLM lacks it
# The oracle is Mistral 4 as it was released, before transformers gave it DeepSeek's factor on the scores.
if "mistral4" in transformers.CONFIG_MAPPING:  # `make test-lowest` has an older transformers
    transformers.models.mistral4.modeling_mistral4.yarn_apply_mscale = lambda rope_parameters, scaling: scaling


def _like(family, without=()):
    return {key: value for key, value in _CLASSIC[family].items() if key not in without}


def _scaled_yarn():
    """New each time, since config classes add to the settings of RoPE that they are given."""
    rope = _CLASSIC["deepseek_v3"]["rope_parameters"] | {"llama_4_scaling_beta": 0.4}
    return {"rope_parameters": rope, "max_position_embeddings": 2560}


_MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_FOUR_RANKS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_QWEN_EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size")
_LATENT = ("num_key_value_heads", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "head_dim")
_ROPE = ("rope_parameters", "max_position_embeddings")

FAMILIES = {
    "qwen3_5_text": _like("qwen3_next", _QWEN_EXPERTS)
    | _FOUR_RANKS
    | {"rope_parameters": {**_MROPE}, "tie_word_embeddings": True},
    "qwen3_5_moe_text": _like("qwen3_next") | _FOUR_RANKS | {"rope_parameters": {**_MROPE}},
    "qwen3_vl_text": {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}},
    "qwen3_vl_moe_text": {key: _CLASSIC["qwen3_next"][key] for key in _QWEN_EXPERTS[:3]}
    | {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}, "tie_word_embeddings": False},
    "glm4_moe": _like("deepseek_v3", (*_LATENT, *_ROPE, "q_lora_rank")) | {"use_qk_norm": True},
    "glm4_moe_lite": _like("deepseek_v3", (*_ROPE, "attention_bias", "first_k_dense_replace"))
    | {"n_group": 1, "topk_group": 1},
    "ministral3": _scaled_yarn() | {"sliding_window": 21},
    "mistral4": _like("deepseek_v3", ["attention_bias"])
    | _scaled_yarn()
    | {"head_dim": 30, "n_group": 1, "topk_group": 1},
}

_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
_DEEPSTACK = _QWEN_VISION | {
    "deepstack_visual_indexes": [],
    "patch_size": 2,
    "num_position_embeddings": 4,
    "spatial_merge_size": 1,
}
_PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
_MISTRAL3 = {"model_type": "mistral3", "vision_config": _PIXTRAL, "tie_word_embeddings": False}

WRAPPERS = {
    "qwen3_5_text": {"model_type": "qwen3_5", "vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe", "vision_config": _QWEN_VISION},
    "qwen3_vl_text": {"model_type": "qwen3_vl", "vision_config": _DEEPSTACK},
    "qwen3_vl_moe_text": {"model_type": "qwen3_vl_moe", "vision_config": _DEEPSTACK},
    "mistral": _MISTRAL3,
    "ministral3": _MISTRAL3 | {"tie_word_embeddings": True},
    "mistral4": _MISTRAL3,
}


def store_inputs_first(folder):
    """Transposes the stacks of experts, which is how Qwen publishes those of Qwen3-VL."""
    edit_tensors(folder, lambda found: found.update({n: t.mT.contiguous() for n, t in found.items() if t.ndim == 3}))
