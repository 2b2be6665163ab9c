"""The GGUF keys of a model that comes from safetensors, and the proof that they describe that very model."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from ... import ops
from ...checkpoints.gguf.architecture import Architecture
from ...checkpoints.gguf.architectures import for_model_type
from ...layers import AttentionSpec, MLPSpec, MoESpec, Rotary
from ...models import Decoder

# The families whose keys `keys_of` knows, and the model types under which they are stored.
_STORED_AS = {
    **{name: name for name in ("llama", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")},
    **{name: name for name in ("granite", "granitemoe", "smollm3")},
    "mistral": "llama",
    "gemma3": "gemma3_text",
}
_WITH_ALL_BIASES = ("llama", "granite", "granitemoe")  # in the others, llama.cpp takes only those of QKV
_COMPARED_POSITIONS = 2048
ADVICE = "convert it with llama.cpp's convert_hf_to_gguf.py --outtype bf16, and give that file as the model"


def architecture_of(model: Decoder, name: str) -> Architecture:
    """Returns the architecture that the model `name` is stored as, or raises ValueError if it cannot be written."""
    family = model.names[0]
    if family not in _STORED_AS or not (architecture := for_model_type(_STORED_AS[family])):
        raise ValueError(
            f"{name} is of the family {family}, and from safetensors a GGUF file is written only for "
            f"{', '.join(sorted(_STORED_AS))}; {ADVICE}"
        )
    has_biases = any(getattr(mixer, "out_bias", False) or getattr(mlp, "bias", False) for mixer, mlp in model.specs)
    if has_biases and architecture.names[0] not in _WITH_ALL_BIASES:
        raise ValueError(f"{name} has biases that llama.cpp does not read in a model of the family {family}")
    return architecture


def _attentions(model: Decoder) -> list[AttentionSpec]:
    return [mixer for mixer, _ in model.specs if isinstance(mixer, AttentionSpec)]


def context_of(model: Decoder) -> int:
    """Returns the file's context. llama.cpp applies no window but Gemma's, so the others end where theirs would act."""
    windows = [spec.window for spec in _attentions(model) if spec.window and model.names[0] != "gemma3"]
    return min([model.context, *windows])


def _original_context(model: Decoder) -> int:
    stated = model.config.count("max_position_embeddings", model.context)
    return model.rotary.settings.count("original_max_position_embeddings", stated)


def rope_divisors(model: Decoder) -> torch.Tensor | None:
    """Returns what Llama 3's scaling divides each frequency by, which a file holds as a tensor."""
    rope = model.rotary.settings
    if model.rotary.kind != "llama3":
        return None
    options: dict[str, Any] = {key: rope.positive(key) for key in ("low_freq_factor", "high_freq_factor", "factor")}
    frequencies = functools.partial(ops.rope_frequencies, model.kv.head_dim, model.rotary.base)
    scaled, _ = frequencies(scaling="llama3", original_length=_original_context(model), **options)
    return (frequencies()[0] / scaled).float()


def _rope_keys(model: Decoder) -> dict[str, Any]:
    rotary = model.rotary
    keys: dict[str, Any] = {"rope.freq_base": float(rotary.base), "rope.dimension_count": model.kv.head_dim}
    if rotary.kind in ("linear", "yarn"):
        keys["rope.scaling.type"] = rotary.kind
        keys["rope.scaling.factor"] = float(
            rotary.settings.positive("factor", model.context / _original_context(model))
        )
    if rotary.kind == "yarn":
        keys["rope.scaling.original_context_length"] = _original_context(model)
    return keys


def _feed_forward_keys(model: Decoder) -> dict[str, Any]:
    spec = model.specs[-1][1]
    if isinstance(spec, MLPSpec):
        return {"feed_forward_length": spec.intermediate_size}
    assert isinstance(spec, MoESpec)
    return {
        "feed_forward_length": model.config.count("intermediate_size", spec.experts.intermediate_size),
        "expert_count": spec.experts.count,
        "expert_used_count": spec.experts.top_k,
        "expert_feed_forward_length": spec.experts.intermediate_size,
        "expert_shared_feed_forward_length": spec.shared and spec.shared.intermediate_size,
    }


def _gemma_keys(model: Decoder) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if "final_logit_softcapping" in model.config:
        keys["final_logit_softcapping"] = float(model.config.positive("final_logit_softcapping"))
    if local := next((spec for spec in _attentions(model) if spec.window and spec.rotary), None):
        assert local.rotary
        keys["attention.sliding_window"] = local.window
        keys["attention.sliding_window_pattern"] = [spec.window is not None for spec in _attentions(model)]
        keys["rope.freq_base_swa"] = float(local.rotary.base)
    return keys


def _granite_keys(model: Decoder) -> dict[str, Any]:
    names = {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }
    return {theirs: float(model.config.positive(ours, 1)) for theirs, ours in names.items()}


_FAMILY_KEYS = {"gemma3": _gemma_keys, "granite": _granite_keys, "granitemoe": _granite_keys}


def keys_of(model: Decoder) -> dict[str, Any]:
    """Returns the keys that stand under the architecture's name."""
    own = _FAMILY_KEYS.get(model.names[0])
    return {
        "vocab_size": model.vocab_size,
        "context_length": context_of(model),
        "embedding_length": model.hidden_size,
        "block_count": model.num_layers,
        "attention.head_count": model.num_heads,
        "attention.head_count_kv": model.kv.num_kv_heads,
        "attention.key_length": model.kv.head_dim,
        "attention.value_length": model.kv.head_dim,
        "attention.layer_norm_rms_epsilon": float(model.norms.eps),
        **_rope_keys(model),
        **_feed_forward_keys(model),
        **(own(model) if own else {}),
    }


def _flattened(path: str, value: Any) -> dict[str, Any]:
    """Returns the plain values in a nest of records and mappings, by their paths."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        return {path: value}
    return {leaf: x for key, member in value.items() for leaf, x in _flattened(f"{path}.{key}", member).items()}


def _description(model: Decoder, context: int) -> dict[str, Any]:
    """Returns all that decides what a model computes from its weights, within `context` tokens."""

    @functools.cache
    def angles(rotary: Rotary) -> torch.Tensor:
        rotary.resize(_COMPARED_POSITIONS)
        rotary.reach(_COMPARED_POSITIONS)
        return torch.stack([rotary.cos[-1], rotary.sin[-1]])

    values = {"embedding_scale": model.embedding_scale, "logit_scale": model.logit_scale, "eps": model.norms.eps}
    for index, (mixer, mlp) in enumerate(model.specs):
        values |= _flattened(f"layers.{index}", {"attention": mixer, "mlp": mlp})
    described: dict[str, Any] = {}
    for path, value in values.items():
        is_idle_window = path.endswith(".window") and value and value >= context
        described[path] = angles(value) if isinstance(value, Rotary) else None if is_idle_window else value
    return described


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and torch.allclose(a, b, atol=1e-3)
    if isinstance(a, float | int) and isinstance(b, float | int):
        return math.isclose(a, b, rel_tol=1e-6)  # a file has float32
    return type(a) is type(b) and a == b


def check_same(model: Decoder, restored: Decoder, name: str) -> None:
    """Raises ValueError unless the model that is `restored` from the keys computes what the model `name` does."""
    ours, theirs = (_description(one, context_of(model)) for one in (model, restored))
    for path in ours | theirs:
        if not _is_same(ours.get(path), theirs.get(path)):
            raise ValueError(
                f"a GGUF file cannot hold the settings of {name}: it would differ in {path}. Write a folder instead"
            )
