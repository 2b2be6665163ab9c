"""GLM-4.5 to 4.7, which have DeepSeek V3's experts and MTP head. Only GLM-4.7-Flash also has its latent attention."""

from typing import Any, ClassVar

from ..layers import MixerSpec
from .deepseek import DeepSeekV3MoE, LatentDecoder

_DEFAULTS: dict[str, Any] = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}


class Glm4MoE(DeepSeekV3MoE):
    names = ("glm4_moe", "Glm4MoeForCausalLM")

    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
    }

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(out_bias=False, qk_norm=self.norms if self.config.flag("use_qk_norm", False) else None)


class Glm4MoELite(LatentDecoder, DeepSeekV3MoE):
    names = ("glm4_moe_lite", "Glm4MoeLiteForCausalLM")

    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {
        "max_position_embeddings": 202752,
        "q_lora_rank": 768,
        "routed_scaling_factor": 1.8,
    }

    def is_dense(self, index: int) -> bool:
        if not (types := self.config.by_layer("mlp_layer_types", str)):
            return super().is_dense(index)
        if len(types) != self.num_layers or not {*types} <= {"dense", "sparse"}:
            raise ValueError(f"mlp_layer_types in {self.config.origin} must be dense or sparse for each layer")
        return bool(types[index] == "dense")
