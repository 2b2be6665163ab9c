"""GLM-4.5 to 4.7, whose experts and MTP head are stored as DeepSeek V3's are."""

from typing import ClassVar

from ..architecture import Settings, Table, mlp_tensors
from ..keys import Keys
from .deepseek import DeepSeekV3, DeepSeekV3MoE


class Glm4Moe(DeepSeekV3MoE):
    names = ("glm4moe",)
    model_type = "glm4_moe"

    tensors: ClassVar[Table] = {
        "post_attention_norm": "post_attention_layernorm",
        **mlp_tensors("mlp.shared_experts", "_shexp"),
    }

    def heads(self, keys: Keys) -> Settings:
        return super().heads(keys) | {
            "partial_rotary_factor": 1.0,  # unless `rope_parameters` has another
            "use_qk_norm": "blk.0.attn_q_norm.weight" in keys.entries,
        }


class Glm4MoeLite(DeepSeekV3):
    """Only Ollama's files name GLM-4.7-Flash. llama.cpp's load as DeepSeek V3, which computes the same."""

    names = ("deepseek2", "glm4moelite")
    model_type = "glm4_moe_lite"

    def matches(self, keys: Keys) -> bool:
        return keys.prefix == "glm4moelite"
