"""Qwen3-Next: gated delta networks, with gated attention in every few layers."""

from typing import Any, ClassVar

from ..layers import DeltaNetSpec, FeedForwardSpec, MixerSpec, NormSpec
from ..layers.gated_attention import GatedAttentionSpec
from .mtp import MTPLayout
from .qwen import Qwen2


class Qwen3Next(Qwen2):
    names: ClassVar[tuple[str, ...]] = ("qwen3_next", "Qwen3NextForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "norm_topk_prob": True,
    }
    towers = ("visual.", "mtp.")
    norm_offset = 1.0

    def configure(self) -> None:
        super().configure()
        config = self.config
        config.choice("output_gate_type", ["swish", "silu"], "silu")  # of the recurrent layers
        if not config.flag("attn_output_gate", True):
            raise ValueError(f"attn_output_gate in {config.origin} is false, which is not supported")
        self.gated_attention = self.attention(GatedAttentionSpec, qk_norm=self.norms)

    def mixer(self, index: int) -> MixerSpec:
        config = self.config
        if not self.is_of_type(index, "linear_attention", (index + 1) % config.count("full_attention_interval", 4) > 0):
            return self.gated_attention
        num_k_heads = config.count("linear_num_key_heads")
        num_v_heads = config.count("linear_num_value_heads")
        if num_v_heads % num_k_heads:
            raise ValueError(f"linear_num_value_heads in {config.origin} is no multiple of linear_num_key_heads")
        return DeltaNetSpec(
            hidden_size=self.hidden_size,
            num_k_heads=num_k_heads,
            head_k_dim=config.count("linear_key_head_dim"),
            num_v_heads=num_v_heads,
            head_v_dim=config.count("linear_value_head_dim"),
            conv_kernel_size=config.count("linear_conv_kernel_dim", 4),
            activation=self.activation,
            norm=NormSpec(eps=self.norms.eps),
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.sparse(index, shared=True)

    def mtp_layout(self) -> MTPLayout:
        if self.config.flag("mtp_use_dedicated_embeddings", False):
            raise ValueError(f"mtp_use_dedicated_embeddings in {self.config.origin} is not supported")
        return MTPLayout(
            prefix="mtp.layers.0",
            embedding_norm="mtp.pre_fc_norm_embedding",
            hidden_norm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            final_norm="mtp.norm",
            load_block=lambda loader: self.assemble(loader, "mtp.layers.0", self.gated_attention, self.feed_forward(0)),
        )
