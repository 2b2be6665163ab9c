"""Model families: one file each, over shared layers."""

from ..checkpoints import Config
from .base import Family, Model
from .llama import Llama

# By `architectures` in config.json, or failing that by `model_type`.
_FAMILIES: dict[str, Family] = {"LlamaForCausalLM": Llama, "LLaMAForCausalLM": Llama}
_TYPES: dict[str, Family] = {"llama": Llama}


def model_for(config: Config) -> Model:
    """The model that `config` describes, checked but not yet loaded."""
    known, names = (_FAMILIES, config.items("architectures", str))
    if not names:
        known, names = _TYPES, [config.text("model_type")]
    family = next((known[name] for name in names if name in known), None)
    if family is None:
        raise ValueError(f"the architecture {names[0]} is not supported; supported is LlamaForCausalLM")
    return family(config)


__all__ = ["Model", "model_for"]
