"""Llama 4's text model. Layers with RoPE attend within chunks; the others attend to everything."""

from dataclasses import replace
from typing import Any, ClassVar

from .. import ops
from ..layers import FeedForwardSpec, MixerSpec, MoESpec, QueryScales
from .decoder import Decoder


class Llama4(Decoder):
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "attention_chunk_size": 8192,
    }
    interleaved = True

    def configure(self) -> None:
        super().configure()
        config = self.config
        self.query_scales = None
        tuning = "attn_temperature_tuning"  # the first checkpoints hold a number here
        if config.integer(tuning) if type(config.values.get(tuning)) is int else config.flag(tuning, True):
            self.query_scales = QueryScales(
                self.context, config.count("floor_scale", 8192), config.positive("attn_scale", 0.1)
            )
            self.tables["query scales"] = self.query_scales
        interval = config.count("no_rope_layer_interval", 4)
        # Despite its name, the list has a 1 for each layer with RoPE.
        self.rotates = config.by_layer("no_rope_layers", int) or [
            (index + 1) % interval for index in range(self.num_layers)
        ]
        if len(self.rotates) < self.num_layers:
            raise ValueError(f"no_rope_layers in {config.origin} must have an entry for each layer")

    def mixer(self, index: int) -> MixerSpec:
        rotates = bool(self.rotates[index])
        chunk = (
            self.optional_count("attention_chunk_size")
            if self.is_of_type(index, "chunked_attention", rotates)
            else None
        )
        if not rotates:
            return self.attention(chunk=chunk, rotary=None, query_scales=self.query_scales)
        norm = ops.Norm(eps=self.norms.eps) if self.config.flag("use_qk_norm", True) else None
        return self.attention(chunk=chunk, late_norm=norm)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        config = self.config
        regular = (index + 1) % config.count("interleave_moe_layer_step", 1) == 0
        if not (index in config.by_layer("moe_layers", int) if "moe_layers" in config else regular):
            return self.mlp(config.count("intermediate_size_mlp"), name="feed_forward")
        return MoESpec(
            replace(self.experts("num_local_experts", "intermediate_size"), transposed=True),
            self.activation,
            {"scoring": "sigmoid"},
            names=("feed_forward",),
            routers=("router",),
            shared=self.mlp(name="shared_expert"),
            weigh_inputs=True,
        )
