"""ERNIE 4.5, dense and with experts. The converter leaves out its head for multi-token prediction."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings, Table, mlp_tensors
from ..keys import Keys


class Ernie(Architecture):
    names = ("ernie4_5",)
    model_type = "ernie4_5"

    def settings(self, keys: Keys) -> Settings:
        usual = super().settings(keys)
        return usual | {"use_bias": usual["attention_bias"]}


class ErnieMoe(Ernie):
    names = ("ernie4_5-moe",)
    model_type = "ernie4_5_moe"

    counts: ClassVar[Mapping[str, str]] = {
        "expert_count": "moe_num_experts",
        "expert_used_count": "moe_k",
        "expert_feed_forward_length": "moe_intermediate_size",
        "interleave_moe_layer_step": "moe_layer_interval",
    }
    tensors: ClassVar[Table] = {
        "exp_probs_b.bias": "mlp.moe_statics.e_score_correction_bias",
        **mlp_tensors("mlp.shared_experts", "_shexp"),
    }

    def settings(self, keys: Keys) -> Settings:
        usual = super().settings(keys)
        shared = keys.block_shape("ffn_down_shexp.weight", 2)  # the key for its size holds another quotient
        return usual | {
            "moe_layer_start_index": keys.integer("leading_dense_block_count", 0),
            "moe_num_shared_experts": shared[1] // usual["moe_intermediate_size"] if shared else 0,
        }
