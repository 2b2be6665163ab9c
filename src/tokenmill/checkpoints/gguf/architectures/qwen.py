"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings
from ..keys import Keys


class Qwen2(Architecture):
    names = ("qwen2",)
    model_type = "qwen2"


class Qwen3(Architecture):
    names = ("qwen3",)
    model_type = "qwen3"


class Qwen3Moe(Architecture):
    names = ("qwen3moe",)
    model_type = "qwen3_moe"

    counts: ClassVar[Mapping[str, str]] = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
    copied: ClassVar[Mapping[str, str]] = {"expert_feed_forward_length": "moe_intermediate_size"}

    def settings(self, keys: Keys) -> Settings:
        settings = super().settings(keys)
        if down := keys.block_shape("ffn_down_exps.weight", 3):
            settings.setdefault("moe_intermediate_size", down[2])
        # Only Ollama's files say whether routing weights are normalised. llama.cpp decides by the architecture.
        return settings | {"norm_topk_prob": keys.flag("norm_top_k_prob", True)}


class Qwen2Moe(Qwen3Moe):
    names = ("qwen2moe",)
    model_type = "qwen2_moe"

    copied: ClassVar[Mapping[str, str]] = {
        **Qwen3Moe.copied,
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }

    def settings(self, keys: Keys) -> Settings:
        settings = super().settings(keys)
        return {"shared_expert_intermediate_size": settings["intermediate_size"]} | settings | {"norm_topk_prob": False}
