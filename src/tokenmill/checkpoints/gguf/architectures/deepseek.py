"""DeepSeek V2 and V3. Newer files keep the latents' up-projection in two halves, and older ones keep it whole."""

from collections.abc import Mapping
from typing import ClassVar

import torch

from ..architecture import Architecture, Joined, Settings, Table, mlp_tensors
from ..keys import Keys
from ..rope import rope_parameters

_SOFTMAX = 1
_SIGMOID = 2
# Older files do not record the groups of experts. These are the published models', by their layers and experts.
_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}


def _up_projection(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Joins keys [heads, kv_lora_rank, qk_nope_head_dim] and values [heads, v_head_dim, kv_lora_rank]."""
    return torch.cat([keys.mT, values], 1).flatten(0, 1)


class DeepSeekMoE(Architecture):
    """The settings of routed and shared experts, with any attention."""

    gating = _SOFTMAX  # in `expert_gating_func`

    copied: ClassVar[Mapping[str, str]] = {
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }

    def settings(self, keys: Keys) -> Settings:
        if keys.get("expert_gating_func") not in (None, self.gating):
            raise keys.refuse("expert_gating_func")
        groups, used_groups = _GROUPS.get((keys.num_layers, keys.integer("expert_count", 0)), (1, 1))
        groups = keys.integer("expert_group_count", groups) or 1
        return super().settings(keys) | {
            "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
            "n_shared_experts": keys.integer("expert_shared_count", 0),
            "n_group": groups,
            "topk_group": keys.integer("expert_group_used_count", used_groups) or 1,
            "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
            "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
        }


class DeepSeekV3MoE(DeepSeekMoE):
    gating = _SIGMOID

    def settings(self, keys: Keys) -> Settings:
        if keys.get("attention.temperature_scale"):  # with softmax routing, that would be Mistral 4
            raise keys.refuse("attention.temperature_scale")
        return super().settings(keys) | {"topk_method": "noaux_tc"}


class DeepSeekV2(DeepSeekMoE):
    names: ClassVar[tuple[str, ...]] = ("deepseek2",)
    model_type = "deepseek_v2"

    counts: ClassVar[Mapping[str, str]] = {"attention.kv_lora_rank": "kv_lora_rank"}
    tensors: ClassVar[Table] = {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": Joined("self_attn.kv_b_proj", others=("attn_v_b",), join=_up_projection),
        **mlp_tensors("mlp.shared_experts", "_shexp"),
    }

    def heads(self, keys: Keys) -> Settings:
        rope_dim = keys.count("rope.dimension_count")
        rope = rope_parameters(keys, rope_dim)
        if keys.get("rope.scaling.yarn_log_multiplier"):  # a tenth of mscale_all_dim, which mscale is taken to equal
            mscale = 10 * keys.positive("rope.scaling.yarn_log_multiplier")
            rope |= {"mscale": mscale, "mscale_all_dim": mscale}
        # Converters disagree on whether `key_length` or `key_length_mla` is the size of a head, so the halves decide.
        key_half = keys.block_shape("attn_k_b.weight", 3)
        value_half = keys.block_shape("attn_v_b.weight", 3)
        return {
            "num_attention_heads": keys.uniform("attention.head_count"),
            "q_lora_rank": keys.get("attention.q_lora_rank"),
            "qk_rope_head_dim": rope_dim,
            "qk_nope_head_dim": key_half[2] if key_half else keys.count("attention.key_length") - rope_dim,
            "v_head_dim": value_half[1] if value_half else keys.count("attention.value_length"),
            "attention_bias": "blk.0.attn_kv_a_mqa.bias" in keys.entries,
            "rope_parameters": rope,
        }


class DeepSeekV3(DeepSeekV2, DeepSeekV3MoE):
    model_type = "deepseek_v3"

    def matches(self, keys: Keys) -> bool:
        """Some files do not name their gating. Only a sigmoid router has a bias for its ranking."""
        gating = keys.get("expert_gating_func")
        return gating == _SIGMOID if gating else bool(keys.block_shape("exp_probs_b.bias", 1))
