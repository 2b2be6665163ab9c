"""Granite MoE."""

from typing import ClassVar

from ..architecture import Architecture, Settings, Table
from ..keys import Keys
from .llama import Mixtral


class GraniteMoe(Architecture):
    names = ("granitemoe",)
    model_type = "granitemoe"
    interleaves = True

    counts = Mixtral.counts
    tensors: ClassVar[Table] = {**Mixtral.tensors, "ffn_gate_inp": "block_sparse_moe.router.layer"}

    def settings(self, keys: Keys) -> Settings:
        if keys.get("expert_shared_feed_forward_length"):
            raise keys.refuse("expert_shared_feed_forward_length")
        usual = super().settings(keys)
        return usual | {
            "attention_multiplier": keys.positive("attention.scale", usual["head_dim"] ** -0.5),
            "embedding_multiplier": keys.positive("embedding_scale", 1),
            "residual_multiplier": keys.positive("residual_scale", 1),
            "logits_scaling": keys.positive("logit_scale"),
        }
