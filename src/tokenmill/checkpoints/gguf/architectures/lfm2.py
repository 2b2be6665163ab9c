"""LFM2, dense and with experts."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings, Table
from ..keys import Keys

_SIGMOID = 2  # as an `expert_gating_func`
_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}


class Lfm2(Architecture):
    names = ("lfm2",)
    model_type = "lfm2"

    counts: ClassVar[Mapping[str, str]] = {"shortconv.l_cache": "conv_L_cache"}
    outer: ClassVar[Table] = {"token_embd_norm": "model.embedding_norm", "output_norm": "model.embedding_norm"}
    tensors: ClassVar[Table] = {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        **{f"ffn_{part}": f"feed_forward.{name}" for part, name in _PROJECTIONS.items()},
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        **{f"ffn_{part}_exps": f"feed_forward.experts.{{}}.{name}" for part, name in _PROJECTIONS.items()},
    }

    def settings(self, keys: Keys) -> Settings:
        if keys.get("attention.sliding_window"):  # only the decoder of an audio codec has one
            raise keys.refuse("attention.sliding_window")
        settings = super().settings(keys)
        if gate := keys.block_shape("ffn_gate.weight", 2):  # some of Ollama's files give the unadjusted size
            settings["intermediate_size"] = gate[0]
        return settings | {
            "layer_types": [
                "full_attention" if heads else "conv" for heads in keys.by_layer("attention.head_count_kv")
            ],
            "norm_eps": settings["rms_norm_eps"],
            "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in keys.entries),
            "block_auto_adjust_ff_dim": False,
        }


class Lfm2Moe(Lfm2):
    names = ("lfm2moe",)
    model_type = "lfm2_moe"

    counts: ClassVar[Mapping[str, str]] = {
        **Lfm2.counts,
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    copied: ClassVar[Mapping[str, str]] = {"expert_weights_scale": "routed_scaling_factor"}

    def settings(self, keys: Keys) -> Settings:
        if keys.integer("expert_gating_func", _SIGMOID) != _SIGMOID:
            raise keys.refuse("expert_gating_func")
        return super().settings(keys) | {
            "num_dense_layers": keys.integer("leading_dense_block_count", 0),
            "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in keys.entries),
        }
