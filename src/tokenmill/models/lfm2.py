"""LFM2 and LFM2.5: gated short convolutions, with attention in every few layers."""

from typing import Any, ClassVar

from ..layers import FeedForwardSpec, MixerSpec, MoESpec
from ..layers.attention import AttentionNames
from ..layers.short_conv import ShortConvSpec
from ..runtime.memory import round_up
from .decoder import Decoder

_WRAPPERS = ("lfm2_vl", "Lfm2VlForConditionalGeneration")
_ATTENTION = AttentionNames(out="out_proj", q_norm="q_layernorm", k_norm="k_layernorm")


class LFM2(Decoder):
    names: ClassVar[tuple[str, ...]] = ("lfm2", "Lfm2ForCausalLM", "LFM2ForCausalLM", *_WRAPPERS)
    wrappers = _WRAPPERS

    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "block_ffn_dim_multiplier": 1.0,
    }
    eps_key = "norm_eps"
    final_norm_name = "embedding_norm"
    mixer_norm_name = "operator_norm"
    mlp_norm_name = "ffn_norm"

    def configure(self) -> None:
        super().configure()
        self.tied = self.config.flag("tie_embedding", self.tied)

    def mixer(self, index: int) -> MixerSpec:
        config = self.config
        is_left_out = "full_attn_idxs" in config and index not in config.by_layer("full_attn_idxs", int)
        if not self.is_of_type(index, "conv", is_left_out):
            return self.attention(qk_norm=self.norms, names=_ATTENTION)
        return ShortConvSpec(
            hidden_size=self.hidden_size,
            conv_kernel_size=config.count("conv_L_cache", 3),
            bias=config.flag("conv_bias", False),
        )

    def intermediate_size(self) -> int:
        """Returns the size of a dense MLP. The config may give that of an ungated one with as many weights."""
        config = self.config
        size = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
        if not config.flag("block_auto_adjust_ff_dim", True):
            return size
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            size = round_up(
                int(config.positive("block_ffn_dim_multiplier") * size), config.count("block_multiple_of", 256)
            )
        if not size:
            raise ValueError(f"block_auto_adjust_ff_dim in {config.origin} leaves the MLP no channels")
        return size

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(self.intermediate_size(), name="feed_forward", projections=("w1", "w3", "w2"))


class LFM2MoE(LFM2):
    names = ("lfm2_moe", "Lfm2MoeForCausalLM")

    defaults: ClassVar[dict[str, Any]] = LFM2.defaults | {"num_experts": 32, "num_experts_per_tok": 4}

    def intermediate_size(self) -> int:
        return self.config.count("intermediate_size")

    def feed_forward(self, index: int) -> FeedForwardSpec:
        config = self.config
        if index < config.integer("num_dense_layers", 2):
            return super().feed_forward(index)
        routing: dict[str, Any] = {"scoring": "sigmoid", "scale": config.positive("routed_scaling_factor", 1)}
        if config.flag("norm_topk_prob", True):
            routing |= {"normalize": "chosen", "eps": 1e-6}
        return MoESpec(
            experts=self.experts("num_experts", "moe_intermediate_size"),
            activation=self.activation,
            routing=routing,
            names=("feed_forward",),
            ranking_biases=("expert_bias",) if config.flag("use_expert_bias", True) else (),
        )
