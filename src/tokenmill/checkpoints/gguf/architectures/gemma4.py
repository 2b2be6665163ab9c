"""Gemma 4's text model, in all its sizes."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Settings, Table, layer_types, mlp_tensors
from ..keys import Keys
from .gemma3 import Gemma3


class Gemma4(Architecture):
    names = ("gemma4",)
    model_type = "gemma4_text"
    varying = ("feed_forward_length", "attention.head_count_kv")

    copied: ClassVar[Mapping[str, str]] = {
        "final_logit_softcapping": "final_logit_softcapping",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    outer: ClassVar[Table] = {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    tensors: ClassVar[Table] = {
        **Gemma3.tensors,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # in Ollama's files
        **mlp_tensors("experts.{}", "_exps"),
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def _attention(self, keys: Keys, usual: Settings) -> Settings:
        """The usual keys describe the global layers, and those that end in "swa" the layers with a window."""
        sliding = keys.sliding_layers(6)
        if sliding[-1]:
            raise keys.refuse("attention.sliding_window_pattern")
        local_dim = keys.count("attention.key_length_swa")
        for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
            if keys.count(key, local_dim) != local_dim:
                raise keys.refuse(key)
        kv_heads = keys.by_layer("attention.head_count_kv", usual["num_attention_heads"])
        first_global = f"blk.{sliding.index(False)}"
        local_rope = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000)}
        return {
            "sliding_window": keys.count("attention.sliding_window"),
            "layer_types": layer_types(sliding),
            "per_layer_config": {
                str(layer): {"head_dim": local_dim if slides else usual["head_dim"], "num_key_value_heads": count}
                for layer, (slides, count) in enumerate(zip(sliding, kv_heads, strict=True))
            },
            # Proportional RoPE is stored as divisors, which are huge for the pairs that do not turn.
            "rope_parameters": {"full_attention": usual["rope_parameters"], "sliding_attention": local_rope},
            "attention_k_eq_v": all(f"{first_global}.attn_{v}.weight" not in keys.entries for v in ("v", "qkv")),
            "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0),
        }

    def settings(self, keys: Keys) -> Settings:
        usual = super().settings(keys)
        table = keys.entries.get("per_layer_token_embd.weight")
        return usual | {
            **self._attention(keys, usual),
            "hidden_act": None,
            "hidden_activation": "gelu_pytorch_tanh",
            "use_double_wide_mlp": keys.by_layer("feed_forward_length")[-1] != usual["intermediate_size"],
            "enable_moe_block": "blk.0.ffn_gate_inp.weight" in keys.entries,
            "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0),
            # No key says so, but the published models with per-layer embeddings are those whose images are causal.
            "use_bidirectional_attention": None if table else "vision",
            "pad_token_id": keys.metadata.integer("tokenizer.ggml.padding_token_id", 0),
            "vocab_size_per_layer_input": table.rows if table else usual["vocab_size"],
        }
