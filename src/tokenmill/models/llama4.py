"""Llama 4's text model. Layers with RoPE attend within chunks; the others attend to everything."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from .. import ops
from ..layers import (
    Attention,
    AttentionSpec,
    FeedForwardSpec,
    Loader,
    MixerSpec,
    MoE,
    MoESpec,
    QKRope,
    QueryScales,
)
from ..layers.linear import one_on
from ..layers.scaled_queries import ScaledQueryAttentionSpec
from .decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Llama4AttentionSpec(AttentionSpec):
    post_rope_norm: ops.Norm | None  # of each head of the queries and keys

    def load(self, loader: Loader, block: str) -> Attention:
        attention = super().load(loader, block)
        if self.rotary is not None and (norm := self.post_rope_norm) is not None:
            attention.qk_rope = QKRope(rotary=self.rotary, q_norm=norm, k_norm=norm, norm_last=True)
        return attention


class Llama4MoESpec(MoESpec):
    def load(self, loader: Loader, block: str) -> MoE:
        return Llama4MoE(loader, block, self)


class Llama4MoE(MoE):
    """The routing weights multiply what goes into an expert, and not what comes out."""

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        assert self.shared is not None
        weights, chosen = self.route(self.router(x))
        total = self.shared(x, residual)
        ones = one_on(x.device).expand(len(x), 1)
        for weight, choice in zip(weights.split(1, 1), chosen.split(1, 1), strict=True):
            total = self.experts(ops.mul(x, weight), ones, choice, total)
        return total


class Llama4(Decoder):
    names = ("llama4", "llama4_text", "Llama4ForCausalLM", "Llama4ForConditionalGeneration")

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
                self.context, period=config.count("floor_scale", 8192), strength=config.positive("attn_scale", 0.1)
            )
            self.tables["query scales"] = self.query_scales

    def mixer(self, index: int) -> MixerSpec:
        # Despite its name, `no_rope_layers` has a 1 for each layer with RoPE.
        usually = (index + 1) % self.config.count("no_rope_layer_interval", 4)
        rotates = bool(self.of_layer("no_rope_layers", int, index, usually))
        chunk = (
            self.optional_count("attention_chunk_size")
            if self.is_of_type(index, "chunked_attention", rotates)
            else None
        )
        if not rotates:
            return self.attention(ScaledQueryAttentionSpec, chunk=chunk, rotary=None, query_scales=self.query_scales)
        norm = ops.Norm(eps=self.norms.eps) if self.config.flag("use_qk_norm", True) else None
        return self.attention(Llama4AttentionSpec, chunk=chunk, post_rope_norm=norm)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        config = self.config
        regular = (index + 1) % config.count("interleave_moe_layer_step", 1) == 0
        if not (index in config.by_layer("moe_layers", int) if "moe_layers" in config else regular):
            return self.mlp(config.count("intermediate_size_mlp"), name="feed_forward")
        return Llama4MoESpec(
            experts=replace(self.experts("num_local_experts", "intermediate_size"), transposed=True),
            activation=self.activation,
            routing={"scoring": "sigmoid"},
            names=("feed_forward",),
            routers=("router",),
            shared=self.mlp(name="shared_expert"),
        )
