"""Mistral, which is Llama with a sliding window, and Mixtral, its mixture of experts."""

from typing import Any, ClassVar

from ..checkpoints import Config
from ..layers import FeedForwardSpec, MixerSpec, MoESpec
from .llama import Llama


class Mistral(Llama):
    names: ClassVar[tuple[str, ...]] = ("mistral", "MistralForCausalLM", "mistral3", "Mistral3ForConditionalGeneration")
    wrappers = ("mistral3", "Mistral3ForConditionalGeneration")  # which may also hold Ministral 3 or Mistral 4

    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def text_config(self, config: Config) -> Config:
        config.section("text_config").choice("model_type", self.names, self.names[0])
        return super().text_config(config)

    def mixer(self, index: int) -> MixerSpec:
        sliding = self.is_of_type(index, "sliding_attention", True)
        return self.attention(window=self.optional_count("sliding_window") if sliding else None)


class Mixtral(Mistral):
    names = ("mixtral", "MixtralForCausalLM")

    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    }

    def feed_forward(self, index: int) -> FeedForwardSpec:
        experts = self.experts("num_local_experts", "intermediate_size")
        return MoESpec(
            experts=experts,
            activation=self.activation,
            routing={"normalize": "chosen"},
            names=("block_sparse_moe", "mlp"),
        )
