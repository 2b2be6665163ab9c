"""Ministral 3, with Mistral Small 3 and Devstral 2, which are stored under its name; and Mistral 4."""

from typing import Any

from ..architecture import Architecture, Settings
from ..keys import Keys
from .deepseek import DeepSeekV2

_BETA = "attention.temperature_scale"
_SMALL_4_BETA = 0.1
# From the keys of `rope_parameters` to those of a file: llama.cpp's first, then those of Ollama's older files.
_YARN = {
    "beta_fast": ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
    "beta_slow": ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
    "mscale": ("rope.scaling.mscale",),
    "mscale_all_dim": ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
    "llama_4_scaling_beta": (_BETA, "rope.scaling_beta"),
    "original_max_position_embeddings": ("rope.scaling.original_context_length",),
}


class Ministral3(Architecture):
    names = ("mistral3",)
    model_type = "ministral3"
    interleaves = True

    def heads(self, keys: Keys) -> Settings:
        usual = super().heads(keys)
        given = {ours: next(filter(None, map(keys.get, theirs)), None) for ours, theirs in _YARN.items()}
        rope: dict[str, Any] = usual["rope_parameters"] | given | {"mscale": given["mscale"] or 1.0}
        return usual | {"rope_parameters": rope, "sliding_window": keys.get("attention.sliding_window")}


class Mistral4(DeepSeekV2):
    """Files made from Mistral's own format have DeepSeek's name, and are known by their scaling of queries."""

    names = ("mistral4", "deepseek2")
    model_type = "mistral4"

    def matches(self, keys: Keys) -> bool:
        return keys.prefix == "mistral4" or bool(keys.get(_BETA))

    def heads(self, keys: Keys) -> Settings:
        usual = super().heads(keys)
        period = keys.get("attention.temperature_length") or keys.get("rope.scaling.original_context_length")
        if period != keys.get("rope.scaling.original_context_length"):
            raise keys.refuse("attention.temperature_length")
        # The converter of transformers' format drops beta. Its only published model has this one.
        beta = keys.get(_BETA) if _BETA in keys else _SMALL_4_BETA
        return usual | {"rope_parameters": usual["rope_parameters"] | {"llama_4_scaling_beta": beta}}
