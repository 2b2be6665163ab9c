"""Granite: dense, with experts, and hybrid. A Granite 4 without Mamba2 is stored as one of the first two."""

from typing import ClassVar

from ...config import Config
from ..architecture import Architecture, Settings, Table, mlp_tensors
from ..keys import Keys
from ..mamba2 import Mamba2Settings, mamba2_tensors
from .llama import Mixtral

_ROTATES = "rope.scaling.finetuned"  # llama.cpp uses this key as Granite's switch for RoPE
_SHARED_SIZE = "expert_shared_feed_forward_length"


def _multipliers(keys: Keys, head_dim: int) -> Settings:
    return {
        "attention_multiplier": keys.positive("attention.scale", head_dim**-0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale", 1),
    }


class Granite(Architecture):
    names = ("granite",)
    model_type = "granite"
    interleaves = True

    def settings(self, keys: Keys) -> Settings:
        if not keys.flag(_ROTATES, True):
            raise keys.refuse(_ROTATES)
        settings = super().settings(keys)
        if keys.get(_SHARED_SIZE):  # without experts, the shared one is stored as a dense MLP
            size = keys.count(_SHARED_SIZE)
            settings["shared_intermediate_size" if self.counts else "intermediate_size"] = size
        return settings | _multipliers(keys, settings["head_dim"])


class GraniteMoe(Granite):
    names = ("granitemoe",)
    model_type = "granitemoe"

    counts = Mixtral.counts
    tensors: ClassVar[Table] = {
        **Mixtral.tensors,
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        **mlp_tensors("shared_mlp", "_shexp"),
    }


class GraniteHybrid(Architecture):
    names = ("granitehybrid",)
    model_type = "granitemoehybrid"
    interleaves = True

    tensors = GraniteMoe.tensors

    def settings(self, keys: Keys) -> Settings:
        settings = super().settings(keys)
        mamba = Mamba2Settings.of(keys)
        expand, rest = divmod(mamba.num_heads * mamba.head_dim, settings["hidden_size"])
        if rest:
            raise keys.refuse("ssm.inner_size")
        experts = keys.integer("expert_count", 0)
        without_key = 0 if experts else settings["intermediate_size"]
        return settings | {
            **_multipliers(keys, settings["head_dim"]),
            "layer_types": ["attention" if heads else "mamba" for heads in keys.by_layer("attention.head_count_kv")],
            "position_embedding_type": "rope" if keys.flag(_ROTATES, True) else "nope",
            "num_local_experts": experts,
            "num_experts_per_tok": keys.uniform("expert_used_count") if experts else 0,
            "shared_intermediate_size": keys.get(_SHARED_SIZE) or without_key,
            "mamba_expand": expand,
            "mamba_n_heads": mamba.num_heads,
            "mamba_n_groups": mamba.num_groups,
            "mamba_d_state": mamba.state_size,
            "mamba_d_conv": mamba.conv_kernel_size,
            "mamba_conv_bias": mamba.conv_bias,
            "mamba_proj_bias": mamba.bias,
        }

    def block_table(self, config: Config, index: int) -> Table:
        dense = {} if config.integer("num_local_experts") else mlp_tensors("shared_mlp")
        return {
            **super().block_table(config, index),
            **dense,
            **mamba2_tensors("mamba", config.count("mamba_n_groups")),
        }
