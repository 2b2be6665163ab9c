"""ERNIE 4.5, dense and with experts."""

from typing import Any, ClassVar

from ..layers import FeedForwardSpec, MixerSpec, MoESpec
from .decoder import Decoder
from .mtp import MTPLayout


class Ernie(Decoder):
    names: ClassVar[tuple[str, ...]] = ("ernie4_5", "Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    }
    interleaved = True

    def configure(self) -> None:
        super().configure()
        self.bias = self.config.flag("use_bias", False)

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(qkv_bias=self.bias, out_bias=self.bias)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(bias=self.bias)


class ErnieMoE(Ernie):
    names: ClassVar[tuple[str, ...]] = ("ernie4_5_moe", "Ernie4_5_MoeForCausalLM")

    defaults: ClassVar[dict[str, Any]] = Ernie.defaults | {"head_dim": None}

    def is_sparse(self, index: int) -> bool:
        config = self.config
        first = config.integer("moe_layer_start_index", 1)
        last = config.integer("moe_layer_end_index", -1, least=-1)
        return not (index < first or 0 <= last < index or (index + 1) % config.count("moe_layer_interval", 1))

    def feed_forward(self, index: int) -> FeedForwardSpec:
        config = self.config
        if not self.is_sparse(index):
            return super().feed_forward(index)
        experts = self.experts("moe_num_experts", "moe_intermediate_size", "moe_k")
        shared = config.integer("moe_num_shared_experts", 2) * experts.intermediate_size
        return MoESpec(
            experts=experts,
            activation=self.activation,
            routing={"normalize": "chosen"},
            ranking_biases=("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
            bias_lead=(1,),
            shared=self.mlp(shared, bias=self.bias, name="shared_experts") if shared else None,
        )

    def mtp_layout(self) -> MTPLayout | None:
        at = "model.mtp_{}.0".format
        return MTPLayout(
            prefix=at("block"),
            embedding_norm=at("emb_norm"),
            hidden_norm=at("hidden_norm"),
            projection=at("linear_proj"),
            final_norm="model.norm",
            load_block=lambda loader: self.load_layer(loader, at("block"), *self.specs[0]),
        )

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("model.mtp_") or super().ignores(tensor)
