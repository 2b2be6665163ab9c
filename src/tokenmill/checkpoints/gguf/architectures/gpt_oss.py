"""gpt-oss."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings, Table, layer_types
from ..keys import Keys


class GptOss(Architecture):
    names = ("gpt-oss", "gptoss")
    model_type = "gpt_oss"

    counts: ClassVar[Mapping[str, str]] = {
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "attention.sliding_window": "sliding_window",
    }
    copied: ClassVar[Mapping[str, str]] = {"expert_feed_forward_length": "intermediate_size"}
    tensors: ClassVar[Table] = {
        "attn_sinks": "self_attn.sinks",  # Ollama's name
        "attn_sinks.weight": "self_attn.sinks",
        "attn_out": "self_attn.o_proj",  # Ollama's name
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    }

    def heads(self, keys: Keys) -> Settings:
        # Ollama's files do not name the scaling, and older ones do not say that its ramp is not truncated.
        return super().heads(keys.with_defaults({"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False}))

    def settings(self, keys: Keys) -> Settings:
        # Its rows would alternate between gate and up, where other families' files have all of the gate's first.
        if merged := next((name for name in keys.entries if "ffn_gate_up_exps" in name), None):
            raise ValueError(f"{keys.origin} has {merged}, as only Ollama's first gpt-oss files do; pull it again")
        return super().settings(keys) | {"layer_types": layer_types(keys.sliding_layers(2))}
