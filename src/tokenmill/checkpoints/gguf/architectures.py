"""A GGUF file's metadata, as the config.json of the same model."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..config import Config
from .container import Entry

Settings = dict[str, Any]
Entries = Mapping[str, Entry]

ROPE_DIVISORS = "rope_freqs.weight"
_GEMMA_27B_LAYERS = 62


class _Keys:
    """The metadata under the architecture's own prefix."""

    def __init__(self, metadata: Config, prefix: str) -> None:
        self.metadata = metadata
        self.prefix = prefix

    def get(self, key: str) -> Any:
        """Returns a value, or None if it is absent or 0, which writers put for what a model does not have."""
        return self.metadata.values.get(f"{self.prefix}.{key}") or None

    def count(self, key: str, *default: int) -> int:
        return self.metadata.count(f"{self.prefix}.{key}", *default)

    def positive(self, key: str, *default: float) -> float:
        return self.metadata.positive(f"{self.prefix}.{key}", *default)

    def refuse(self, key: str) -> ValueError:
        found = reprlib.repr(self.get(key))
        return ValueError(f"{self.prefix}.{key} in {self.metadata.origin} is {found}, which is not supported")


def _rope(keys: _Keys, entries: Entries, head_dim: int) -> Settings:
    rope: Settings = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base", 10000)}
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    kind = keys.get("rope.scaling.type") or ("linear" if factor else "none")
    if kind not in ("none", "linear", "yarn"):
        raise keys.refuse("rope.scaling.type")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor or 1.0}
    if kind == "yarn":
        rope |= {
            "original_max_position_embeddings": keys.get("rope.scaling.original_context_length"),
            "attention_factor": keys.get("rope.scaling.yarn_attn_factor"),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast"),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow"),
        }
    for key, neutral in (("rope.dimension_count", head_dim), ("rope.scaling.attn_factor", 1)):
        if keys.get(key) not in (None, neutral):
            raise keys.refuse(key)
    if entry := entries.get(ROPE_DIVISORS):
        divisors = entry.read(0, 1) if entry.shape == (head_dim // 2,) else None
        if not isinstance(divisors, torch.Tensor) or not ((divisors > 0) & divisors.isfinite()).all():
            raise ValueError(f"{entry} must hold {head_dim // 2} positive floats")
        rope["frequency_divisors"] = divisors[0].tolist()
    return rope


def _common_settings(keys: _Keys, entries: Entries) -> Settings:
    hidden_size = keys.count("embedding_length")
    num_heads = keys.count("attention.head_count")
    head_dim = keys.count("attention.key_length", max(hidden_size // num_heads, 1))
    if keys.count("attention.value_length", head_dim) != head_dim:
        raise keys.refuse("attention.value_length")
    if not keys.metadata.flag(f"{keys.prefix}.attention.causal", True):
        raise ValueError(f"{keys.metadata.origin} holds an encoder: its attention is not causal")
    if "token_embd.weight" not in entries:
        raise ValueError(f"{keys.metadata.origin} lacks the tensor token_embd.weight")
    return {
        "vocab_size": entries["token_embd.weight"].rows,
        "max_position_embeddings": keys.count("context_length"),
        "hidden_size": hidden_size,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, entries, head_dim),
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
    }


def _nothing_more(keys: _Keys, shared: Settings) -> Settings:
    return {}


def _mixtral(keys: _Keys, shared: Settings) -> Settings:
    return {"num_local_experts": keys.count("expert_count"), "num_experts_per_tok": keys.count("expert_used_count")}


def _granite_moe(keys: _Keys, shared: Settings) -> Settings:
    if keys.get("expert_shared_feed_forward_length"):
        raise keys.refuse("expert_shared_feed_forward_length")
    return _mixtral(keys, shared) | {
        "attention_multiplier": keys.positive("attention.scale", shared["head_dim"] ** -0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1),
        "residual_multiplier": keys.positive("residual_scale", 1),
        "logits_scaling": keys.positive("logit_scale"),
    }


def _qwen3_moe(keys: _Keys, shared: Settings) -> Settings:
    top_k = keys.count("expert_used_count")
    return {
        "num_experts": keys.count("expert_count"),
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", shared["intermediate_size"] // top_k),
        "norm_topk_prob": True,  # the file does not say; llama.cpp decides by the architecture
    }


def _qwen2_moe(keys: _Keys, shared: Settings) -> Settings:
    intermediate_size = keys.count("expert_shared_feed_forward_length", shared["intermediate_size"])
    return _qwen3_moe(keys, shared) | {"norm_topk_prob": False, "shared_expert_intermediate_size": intermediate_size}


def _gemma3(keys: _Keys, shared: Settings) -> Settings:
    num_layers = shared["num_hidden_layers"]
    window = keys.get("attention.sliding_window")
    sliding = keys.get("attention.sliding_window_pattern")
    if not isinstance(sliding, list):
        period = keys.count("attention.sliding_window_pattern", 6)
        sliding = [window and (layer + 1) % period for layer in range(num_layers)]
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10000)}
    # The file does not hold the scale of the queries. Only the largest model's differs from the usual one.
    is_largest = num_layers == _GEMMA_27B_LAYERS
    query_size = shared["hidden_size"] // shared["num_attention_heads"] if is_largest else shared["head_dim"]
    return {
        "hidden_act": None,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": window,
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "rope_parameters": {"full_attention": shared["rope_parameters"], "sliding_attention": local},
        "query_pre_attn_scalar": query_size,
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp's converter does to a family's checkpoints."""

    name: str  # in transformers
    model_type: str
    settings: Callable[[_Keys, Settings], Settings] = _nothing_more
    modules: Mapping[str, str] = field(default_factory=dict)  # those of a layer that are not named as most are
    interleaves: bool = False  # rows of queries and keys are reordered, for a RoPE that rotates adjacent pairs
    norm_offset: float = 0  # added to the weights of norms


def _sparse_block(router: str) -> dict[str, str]:
    experts = {f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    return experts | {"ffn_gate_inp": f"block_sparse_moe.{router}"}


_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL = Architecture(
    name="MixtralForCausalLM", model_type="mixtral", settings=_mixtral, modules=_sparse_block("gate"), interleaves=True
)
_ARCHITECTURES = {
    "llama": Architecture(name="LlamaForCausalLM", model_type="llama", interleaves=True),
    "qwen2": Architecture(name="Qwen2ForCausalLM", model_type="qwen2"),
    "qwen3": Architecture(name="Qwen3ForCausalLM", model_type="qwen3"),
    "qwen2moe": Architecture(name="Qwen2MoeForCausalLM", model_type="qwen2_moe", settings=_qwen2_moe),
    "qwen3moe": Architecture(name="Qwen3MoeForCausalLM", model_type="qwen3_moe", settings=_qwen3_moe),
    "gemma3": Architecture(
        name="Gemma3ForCausalLM", model_type="gemma3_text", settings=_gemma3, modules=_GEMMA_NORMS, norm_offset=1
    ),
    "granitemoe": Architecture(
        name="GraniteMoeForCausalLM",
        model_type="granitemoe",
        settings=_granite_moe,
        modules=_sparse_block("router.layer"),
        interleaves=True,
    ),
}


def describe(metadata: Config, entries: Entries) -> tuple[Architecture, Config]:
    """Returns the model's architecture, and the config.json that its metadata amounts to."""
    if (kind := metadata.text("general.type", "model")) != "model":
        raise ValueError(f"{metadata.origin} holds no language model: its type is {kind}")
    name = metadata.text("general.architecture")
    if name not in _ARCHITECTURES:
        raise ValueError(f"{metadata.origin} has the architecture {name}; supported are {', '.join(_ARCHITECTURES)}")
    keys = _Keys(metadata, name)
    architecture = _MIXTRAL if name == "llama" and keys.get("expert_count") else _ARCHITECTURES[name]
    if keys.count("block_count") > len(entries):
        raise ValueError(f"{metadata.origin} has {len(entries)} tensors, too few for {keys.get('block_count')} layers")
    shared = _common_settings(keys, entries) | {
        "architectures": [architecture.name],
        "model_type": architecture.model_type,
    }
    return architecture, Config(shared | architecture.settings(keys, shared), metadata.origin)
