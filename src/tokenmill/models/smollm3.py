"""SmolLM3: Llama with no position embedding (NoPE) in every fourth layer."""

from typing import Any, ClassVar

from ..layers import MixerSpec
from .llama import Llama


class SmolLM3(Llama):
    names = ("smollm3", "SmolLM3ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def mixer(self, index: int) -> MixerSpec:
        config = self.config
        # Despite its name, `no_rope_layers` has a 1 for each layer with RoPE.
        rotated = self.of_layer("no_rope_layers", int, index, (index + 1) % config.count("no_rope_layer_interval", 4))
        local = self.is_of_type(index, "sliding_attention", config.flag("use_sliding_window", False) and not rotated)
        return self.attention(
            rotary=self.rotary if rotated else None,
            window=self.optional_count("sliding_window") if local else None,
        )
