"""OLMo 2, and OLMo 3, which llama.cpp stores under the same name."""

from typing import ClassVar

from ...config import Config
from ..architecture import Architecture, Settings, Table, layer_types
from ..keys import Keys


class Olmo2(Architecture):
    names: ClassVar[tuple[str, ...]] = ("olmo2",)
    model_type = "olmo2"

    tensors: ClassVar[Table] = {
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }


class Olmo3(Olmo2):
    names = ("olmo2", "olmo3")
    model_type = "olmo3"

    def matches(self, keys: Keys) -> bool:
        return keys.prefix == "olmo3" or bool(keys.get("attention.sliding_window"))

    def heads(self, keys: Keys) -> Settings:
        """Ollama keeps YaRN's whole factor on cos and sin under a key that llama.cpp uses for a further one."""
        values = dict(keys.metadata.values)
        if factor := values.pop("olmo3.rope.scaling.attn_factor", None):
            values["olmo3.rope.scaling.yarn_attn_factor"] = factor
        return super().heads(Keys(Config(values, keys.origin), keys.entries))

    def settings(self, keys: Keys) -> Settings:
        usual = super().settings(keys)
        rope = usual["rope_parameters"]
        local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", rope["rope_theta"])}
        return usual | {
            "sliding_window": keys.get("attention.sliding_window"),
            "layer_types": layer_types(keys.sliding_layers(4)),
            "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        }
