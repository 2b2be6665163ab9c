"""Muse Glimmer's text model: sandwich norms, gated attention, and RoPE only in the layers with a window."""

import dataclasses
from typing import Any, ClassVar

import torch

from ..layers import Block, FeedForwardSpec, Loader, MixerSpec, NormSpec
from ..layers.block import load_sandwich
from ..layers.gated_attention import GatedAttentionSpec
from .decoder import Decoder


class MuseGlimmer(Decoder):
    names = ("muse_glimmer", "muse_glimmer_text", "MuseGlimmerForConditionalGeneration", "MuseGlimmerForCausalLM")
    towers = ("vision_tower.", "vision_adapter.", "vision_projection.")

    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
    }
    activation_key = "hidden_activation"

    def configure(self) -> None:
        super().configure()
        config = self.config
        if config.flag("attention_bias", False):
            raise ValueError(f"attention_bias in {config.origin} is not supported for Muse Glimmer")
        self.block_norms = dataclasses.replace(self.norms, offset=1.0)  # the final norm has no offset
        self.plain_norms = dataclasses.replace(self.norms, weighted=False)
        self.post_norms = NormSpec(eps=config.positive("post_norm_eps", 1e-8), offset=1.0)
        self.logit_scale = config.positive("output_multiplier", 26**-0.5)
        self.logit_cap = self.optional_positive("final_logit_softcapping")

    def _is_rotated(self, index: int, otherwise: bool) -> bool:
        """`layer_rope_theta` repeats RoPE's base for each layer, or has 0 where there is no rotation."""
        if (thetas := self.config.values.get("layer_rope_theta")) is None:
            return otherwise
        base = self.rotary.base
        if not isinstance(thetas, list) or len(thetas) != self.num_layers or thetas[index] not in (0, None, base):
            raise ValueError(f"layer_rope_theta in {self.config.origin} must be 0 or {base:g} for each layer")
        return bool(thetas[index])

    def mixer(self, index: int) -> MixerSpec:
        usually_local = (self.num_layers - 1 - index) % 4 > 0
        local = self.is_of_type(index, "sliding_attention", usually_local)
        return self.attention(
            GatedAttentionSpec,
            gate="gate_proj",
            rotary=self.rotary if self._is_rotated(index, usually_local) else None,
            window=self.optional_count("sliding_window") if local else None,
            qk_norm=self.plain_norms,
            scale=self.config.positive("qk_scale_factor", 3.87) * self.kv.head_dim**-0.5,
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp()

    def assemble(self, loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec) -> Block:
        return load_sandwich(loader, name, mixer, mlp, self.hidden_size, pre=self.block_norms, post=self.post_norms)

    def load_ends(self, loader: Loader) -> None:
        super().load_ends(loader)
        self._embedding_norm = self.plain_norms.load(loader, "embed_norm", self.hidden_size)

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._embedding_norm(super().embed(tokens))
