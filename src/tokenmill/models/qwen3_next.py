"""Qwen3-Next: gated delta networks, with gated attention in every few layers."""

from typing import Any, ClassVar

from ..layers import DeltaNetSpec, FeedForwardSpec, MixerSpec, NormSpec
from .qwen import Qwen2


class Qwen3Next(Qwen2):
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
    }
    norm_offset = 1.0

    def mixer(self, index: int) -> MixerSpec:
        config = self.config
        if not self.is_of_type(index, "linear_attention", (index + 1) % config.count("full_attention_interval", 4) > 0):
            return self.attention(head_norm=self.norms, gated=True)
        key_heads = config.count("linear_num_key_heads")
        heads = config.count("linear_num_value_heads")
        if heads % key_heads:
            raise ValueError(f"linear_num_value_heads in {config.origin} is no multiple of linear_num_key_heads")
        return DeltaNetSpec(
            self.hidden_size,
            key_heads,
            config.count("linear_key_head_dim"),
            heads,
            config.count("linear_value_head_dim"),
            config.count("linear_conv_kernel_dim", 4),
            self.activation,
            NormSpec(self.norms.eps),
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.sparse(index, shared=True)

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("mtp.")
