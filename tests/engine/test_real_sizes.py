"""The heads, groups and experts of published models, in a few narrow layers."""

import pytest

from .families import write_family
from .test_families import TOLERANCE, distance

pytestmark = pytest.mark.exhaustive


def _heads(queries, keys, head_dim):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": head_dim}


def _latent(heads, kv_lora_rank, qk_nope_head_dim, v_head_dim):
    sizes = {"kv_lora_rank": kv_lora_rank, "qk_nope_head_dim": qk_nope_head_dim, "v_head_dim": v_head_dim}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": heads, "qk_rope_head_dim": 64}


def _delta_net(value_heads):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return sizes | {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads}


def _mamba(heads, head_dim):
    return {"mamba_num_heads": heads, "mamba_head_dim": head_dim, "ssm_state_size": 128, "n_groups": 8}


def _routed(count, top_k):
    return {"n_routed_experts": count, "num_experts_per_tok": top_k, "n_group": 1, "topk_group": 1}


MODELS = {
    "Qwen3.5-27B": ("qwen3_5_text", _heads(24, 4, 256) | _delta_net(48)),
    "Qwen3.5-397B": (
        "qwen3_5_moe_text",
        _heads(32, 2, 256) | _delta_net(64) | {"num_experts": 512, "num_experts_per_tok": 10},
    ),
    "Gemma-4-E2B": ("gemma4_text", _heads(8, 1, 256) | {"global_head_dim": 512, "hidden_size_per_layer_input": 256}),
    "Gemma-4-26B": (
        "gemma4_text:experts",
        _heads(16, 8, 256)
        | {"global_head_dim": 512, "num_global_key_value_heads": 2, "num_experts": 128, "top_k_experts": 8},
    ),
    "gpt-oss-120b": ("gpt_oss", _heads(64, 8, 64) | {"num_local_experts": 128, "num_experts_per_tok": 4}),
    "GLM-4.7": ("glm4_moe", _heads(96, 8, 128) | _routed(160, 8)),
    "GLM-4.7-Flash": ("glm4_moe_lite", _latent(20, 512, 192, 256) | _routed(64, 4) | {"head_dim": 64}),
    "Mistral-Small-4": ("mistral4", _latent(32, 256, 64, 128) | _routed(128, 4) | {"head_dim": 128}),
    "Muse-Glimmer": ("muse_glimmer_text", _heads(32, 2, 128) | {"hidden_size": 96}),
    "Nemotron-Nano-9B": ("nemotron_h", _heads(40, 8, 128) | _mamba(128, 80) | {"hybrid_override_pattern": "M-*"}),
    "Nemotron-3-Ultra": ("nemotron_h:latent", _heads(64, 2, 128) | _mamba(256, 64) | _routed(512, 22)),
    "Granite-4.0-H-Tiny": (
        "granitemoehybrid",
        _heads(12, 4, 128)
        | {"hidden_size": 1536, "mamba_n_heads": 48, "mamba_d_state": 128}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "initializer_range": 0.03},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(tmp_path, name):
    family, sizes = MODELS[name]
    assert distance(write_family(tmp_path, family, **{"initializer_range": 0.05} | sizes)) < TOLERANCE
