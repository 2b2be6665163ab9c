"""Phi-3, Phi-4 and Phi-4-mini: Llama with merged projections, and perhaps a partial rotation and LongRoPE."""

from typing import Any, ClassVar

from ..checkpoints import Config
from ..layers import FeedForwardSpec, MixerSpec
from ..layers.attention import AttentionNames
from .decoder import Decoder


class Phi3(Decoder):
    names = ("phi3", "Phi3ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    def text_config(self, config: Config) -> Config:
        """Phi keeps LongRoPE's original context outside RoPE's settings, and once called it su or yarn."""
        key = "rope_scaling" if config.section("rope_scaling").values else "rope_parameters"
        rope = config.section(key)
        if rope.text("rope_type", rope.text("type", "default")) not in ("longrope", "su", "yarn"):
            return config
        original = "original_max_position_embeddings"
        longrope = {"rope_type": "longrope", original: config.count(original, rope.count(original, 4096))}
        return Config(config.values | {key: rope.values | longrope}, config.origin)

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(names=AttentionNames(qkv="qkv_proj"), window=self.optional_count("sliding_window"))

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(projections=("gate_up_proj", "gate_up_proj", "down_proj"), bias=self.mlp_bias)
