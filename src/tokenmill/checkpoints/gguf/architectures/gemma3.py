"""Gemma 3's text model."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings, Table, layer_types
from ..keys import Keys

_27B_LAYERS = 62
# Ollama's files leave out what the published models share, and how those with a long context scale RoPE.
_PUBLISHED = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
_STRETCHED_CONTEXT = 131072
_STRETCHING = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}


class Gemma3(Architecture):
    names = ("gemma3",)
    model_type = "gemma3_text"
    norm_offset = 1.0

    copied: ClassVar[Mapping[str, str]] = {"final_logit_softcapping": "final_logit_softcapping"}
    tensors: ClassVar[Table] = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def settings(self, keys: Keys) -> Settings:
        is_stretched = keys.count("context_length") >= _STRETCHED_CONTEXT and "rope.scaling.type" not in keys
        is_ollamas = "attention.layer_norm_rms_epsilon" not in keys or "vision.block_count" in keys
        keys = keys.with_defaults(_PUBLISHED | (_STRETCHING if is_ollamas and is_stretched else {}))
        usual = super().settings(keys)
        local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa")}
        # The file does not hold the scale of the queries. Only the largest model's differs from the usual one.
        is_largest = keys.num_layers == _27B_LAYERS
        query_size = usual["hidden_size"] // usual["num_attention_heads"] if is_largest else usual["head_dim"]
        return usual | {
            "hidden_act": None,
            "hidden_activation": "gelu_pytorch_tanh",
            "sliding_window": keys.get("attention.sliding_window"),
            "layer_types": layer_types(keys.sliding_layers(6)),
            "rope_parameters": {"full_attention": usual["rope_parameters"], "sliding_attention": local},
            "query_pre_attn_scalar": query_size,
        }
