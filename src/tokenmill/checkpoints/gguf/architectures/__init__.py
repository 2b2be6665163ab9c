"""The architectures that GGUF files name: one short file for each family, which is found by itself."""

import functools

from ....discovery import subclasses_in
from ...config import Config
from ..architecture import Architecture
from ..keys import Keys

# From Ollama's spellings to llama.cpp's.
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


@functools.cache
def known() -> list[Architecture]:
    """Returns every architecture, each before those that it extends."""
    found = subclasses_in(__name__, Architecture, "model_type")
    return [kind() for kind in sorted(found, key=lambda kind: -len(kind.__mro__))]


def for_model_type(model_type: str) -> Architecture | None:
    """Returns the architecture under which llama.cpp's converter stores a model type."""
    return next((architecture for architecture in reversed(known()) if architecture.model_type == model_type), None)


def describe(keys: Keys) -> tuple[Architecture, Config]:
    """Returns the model's architecture, and the config.json that its metadata amounts to."""
    if (kind := keys.metadata.text("general.type", "model")) != "model":
        raise ValueError(f"{keys.origin} holds no language model: its type is {kind}")
    keys = keys.with_defaults({usual: keys.get(other) for other, usual in _OLLAMA_KEYS.items() if keys.get(other)})
    architecture = next((one for one in known() if keys.prefix in one.names and one.matches(keys)), None)
    if architecture is None:
        names = sorted({name for one in known() for name in one.names})
        raise ValueError(f"{keys.origin} has the architecture {keys.prefix}; supported are {', '.join(names)}")
    if (blocks := keys.count("block_count")) > len(keys.entries):
        raise ValueError(f"{keys.origin} has {len(keys.entries)} tensors, too few for {blocks} layers")
    if "prism.hadamard.version" in keys.metadata:
        raise ValueError(f"{keys.origin} has weights that are rotated (prism.hadamard), which is not supported")
    stored = {name.split(".")[1] for name in keys.entries if name.startswith("blk.")}
    if empty := [layer for layer in range(keys.num_layers) if str(layer) not in stored]:
        raise ValueError(f"{keys.origin} lacks the tensors blk.{empty[0]}.*")
    if not keys.flag("attention.causal", True):
        raise ValueError(f"{keys.origin} holds an encoder: its attention is not causal")
    if "token_embd.weight" not in keys.entries:
        raise ValueError(f"{keys.origin} lacks the tensor token_embd.weight")
    return architecture, Config(architecture.settings(keys), keys.origin)
