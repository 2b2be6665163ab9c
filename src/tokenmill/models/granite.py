"""Granite MoE, which scales its embeddings, scores, residual branches and logits."""

from ..layers import FeedForwardSpec, MixerSpec, MoESpec
from .decoder import Decoder


class GraniteMoE(Decoder):
    names = ("granitemoe", "GraniteMoeForCausalLM")

    def configure(self) -> None:
        super().configure()
        self.embedding_scale = self.config.positive("embedding_multiplier", 1)
        self.logit_scale = 1 / self.config.positive("logits_scaling", 1)
        self.branch_scale = self.config.positive("residual_multiplier", 1)

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(scale=self.config.positive("attention_multiplier", 1), out_scale=self.branch_scale)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return MoESpec(
            experts=self.experts("num_local_experts", "intermediate_size"),
            activation=self.activation,
            routing={"normalize": "chosen", "scale": self.branch_scale},
            names=("block_sparse_moe",),
            routers=("router.layer", "router"),
        )
