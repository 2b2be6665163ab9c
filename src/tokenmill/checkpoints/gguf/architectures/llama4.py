"""Llama 4's text model. What a file does not say is taken from the published models, as llama.cpp takes it."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings, Table, mlp_tensors
from ..keys import Keys

_CHUNK = 8192
_MAVERICK_EXPERTS = 128  # the only model without a norm of queries and keys


class Llama4(Architecture):
    names = ("llama4",)
    model_type = "llama4_text"

    counts: ClassVar[Mapping[str, str]] = {"feed_forward_length": "intermediate_size_mlp"}
    copied: ClassVar[Mapping[str, str]] = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
    }
    tensors: ClassVar[Table] = {
        "ffn_gate_inp": "feed_forward.router",
        **mlp_tensors("feed_forward"),
        **mlp_tensors("feed_forward.experts.{}", "_exps"),
        **mlp_tensors("feed_forward.shared_expert", "_shexp"),
    }

    def settings(self, keys: Keys) -> Settings:
        layers = range(keys.num_layers)
        is_chunked = keys.integer("attention.sliding_window", _CHUNK) != 0  # 0 says that all layers see everything
        rotates = [int(not is_chunked or (layer + 1) % 4 != 0) for layer in layers]
        return super().settings(keys) | {
            "no_rope_layers": keys.by_layer("attention.rope_pattern") if "attention.rope_pattern" in keys else rotates,
            "attention_chunk_size": (keys.get("attention.chunk_size") or _CHUNK) if is_chunked else None,
            "attn_temperature_tuning": is_chunked,
            "use_qk_norm": keys.flag("use_qk_norm", keys.get("expert_count") != _MAVERICK_EXPERTS),
            "moe_layers": [layer for layer in layers if f"blk.{layer}.ffn_gate_inp.weight" in keys.entries],
        }
