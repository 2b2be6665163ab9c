"""Ministral 3, with Mistral Small 3 and Devstral 2, which are stored under its name; and Mistral 4."""

from ..architecture import Architecture, Settings
from ..keys import Keys
from .deepseek import DeepSeekV2

_BETA = "attention.temperature_scale"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
_SMALL_4_BETA = 0.1


class Ministral3(Architecture):
    names = ("mistral3",)
    model_type = "ministral3"
    interleaves = True

    def heads(self, keys: Keys) -> Settings:
        usual = super().heads(keys)
        rope = usual["rope_parameters"] | {
            "mscale": keys.get("rope.scaling.mscale") or 1.0,  # only Ollama records it
            "mscale_all_dim": keys.get("rope.scaling.yarn_log_multiplier"),
            "llama_4_scaling_beta": keys.get(_BETA),
            "original_max_position_embeddings": keys.get(_ORIGINAL_CONTEXT),
        }
        return usual | {"rope_parameters": rope, "sliding_window": keys.get("attention.sliding_window")}


class Mistral4(DeepSeekV2):
    """Files made from Mistral's own format have DeepSeek's name, and are known by their scaling of queries."""

    names = ("mistral4", "deepseek2")
    model_type = "mistral4"

    def matches(self, keys: Keys) -> bool:
        return keys.prefix == "mistral4" or bool(keys.get(_BETA))

    def heads(self, keys: Keys) -> Settings:
        usual = super().heads(keys)
        if keys.get("attention.temperature_length") not in (None, keys.get(_ORIGINAL_CONTEXT)):
            raise keys.refuse("attention.temperature_length")
        # The converter of transformers' format drops beta. Its only published model has this one.
        beta = keys.get(_BETA) if _BETA in keys else _SMALL_4_BETA
        return usual | {"rope_parameters": usual["rope_parameters"] | {"llama_4_scaling_beta": beta}}
