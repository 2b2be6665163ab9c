"""Llama 1 to 3, SmolLM2 and their like: grouped-query attention with RoPE, and a gated MLP."""

from typing import ClassVar

from ..layers import FeedForwardSpec, MixerSpec
from .decoder import Decoder


class Llama(Decoder):
    names: ClassVar[tuple[str, ...]] = ("llama", "LlamaForCausalLM", "LLaMAForCausalLM")
    wrappers: ClassVar[tuple[str, ...]] = (
        "idefics3",
        "Idefics3ForConditionalGeneration",
        "smolvlm",
        "SmolVLMForConditionalGeneration",
    )

    def mixer(self, index: int) -> MixerSpec:
        return self.attention()

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(bias=self.mlp_bias)
