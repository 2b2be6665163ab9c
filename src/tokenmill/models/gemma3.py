"""Gemma 3's text model: mostly sliding-window attention, sandwich norms and soft-capped logits."""

from typing import Any, ClassVar

from ..layers import Block, FeedForwardSpec, Loader, MixerSpec, Rotary
from ..layers.block import load_sandwich
from ..layers.rotary import local_settings
from .decoder import Decoder


class Gemma3(Decoder):
    names = ("gemma3", "gemma3_text", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    # Multimodal checkpoints leave out whatever has these values.
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "rope_theta": 1e6,
    }
    activation_key = "hidden_activation"
    norm_offset = 1.0

    def configure(self) -> None:
        super().configure()
        config = self.config
        if config.flag("use_bidirectional_attention", False):
            raise ValueError(
                f"{config.origin} describes an encoder (use_bidirectional_attention), which cannot generate"
            )
        settings = local_settings(config, config.positive("rope_local_base_freq", 1e4))
        self.local_rotary = Rotary(settings, self.kv.head_dim, self.context)
        self.tables["local"] = self.local_rotary
        self.embedding_scale = self.hidden_size**0.5
        self.logit_cap = self.optional_positive("final_logit_softcapping")

    def mixer(self, index: int) -> MixerSpec:
        config = self.config
        local = self.is_of_type(index, "sliding_attention", (index + 1) % config.count("sliding_window_pattern", 6) > 0)
        return self.attention(
            rotary=self.local_rotary if local else self.rotary,
            window=self.optional_count("sliding_window") if local else None,
            scale=config.positive("query_pre_attn_scalar", 256) ** -0.5,
            qk_norm=self.norms,
            whole_spans=True,
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(bias=self.mlp_bias)

    def assemble(self, loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec) -> Block:
        return load_sandwich(loader, name, mixer, mlp, self.hidden_size, pre=self.norms, post=self.norms)
