"""Finds transformers' classes for a checkpoint, and refuses what its config alone shows that the engine cannot run."""

import json
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ...checkpoints import Checkpoint, Config
from ...layers.rotary import UNSCALED_KEYS, Contexts, stretched_contexts
from .interface import uses_interface

_LAYER_TYPES = {"full_attention", "sliding_attention"}


class Unsupported(ValueError):
    """Its message completes "the architecture X is not supported: "."""


def _own_class(checkpoint: Checkpoint, role: str) -> Any:
    """Imports the checkpoint's own code. A hub snapshot lacks it so far, and its folder is named by its commit."""
    reference = checkpoint.config.section("auto_map").text(role)
    if "--" in reference or (checkpoint.folder / f"{reference.split('.')[0]}.py").is_file():
        return get_class_from_dynamic_module(reference, str(checkpoint.folder))
    return get_class_from_dynamic_module(reference, checkpoint.name, revision=checkpoint.folder.name)


def _is_named(config_class: type, model_class: type, architectures: list[str]) -> bool:
    """Whether `architectures` names these classes.

    A type may borrow another's model class, and a multimodal checkpoint is named for more than its text model.
    """
    names = model_class.__name__.lower(), config_class.__name__.lower().removesuffix("config") + "forcausallm"
    return not architectures or any(
        name.lower() in names or name.endswith("ForConditionalGeneration") for name in architectures
    )


def _classes(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """Returns transformers' config class and model class for the checkpoint."""
    own = checkpoint.config.section("auto_map")
    kind = checkpoint.config.text("model_type")
    known = CONFIG_MAPPING[kind] if kind in CONFIG_MAPPING else None  # noqa: SIM401  # its `get` misses lazy entries
    if "AutoModelForCausalLM" in own and trust_remote_code:
        config_class = known if known and "AutoConfig" not in own else _own_class(checkpoint, "AutoConfig")
        return config_class, _own_class(checkpoint, "AutoModelForCausalLM")
    built_in = MODEL_FOR_CAUSAL_LM_MAPPING.get(known, None) if known else None
    if known and built_in and _is_named(known, built_in, checkpoint.config.items("architectures", str)):
        return known, built_in
    if "AutoModelForCausalLM" in own:
        raise Unsupported(
            "it needs the checkpoint's own code, which runs only with trust_remote_code=True or --trust-remote-code"
        )
    if built_in:
        raise Unsupported(f"transformers' causal language model of the type {kind!r} is {built_in.__name__}")
    raise Unsupported(f"transformers has no causal language model of the type {kind!r}")


def _settings(checkpoint: Checkpoint) -> Any:
    """Reads config.json as transformers does: null differs from absent, and {"__float__": "Infinity"} is a number."""
    text = (checkpoint.folder / "config.json").read_bytes()
    values = json.loads(text, object_hook=lambda entry: float(entry["__float__"]) if "__float__" in entry else entry)
    added = values.get("rope_scaling")
    saved = values.get("rope_parameters")
    if isinstance(added, dict) and isinstance(saved, dict):  # transformers would drop the base with the rest of `saved`
        values["rope_scaling"] = {key: saved[key] for key in UNSCALED_KEYS if key in saved} | added
    return values


def describe(checkpoint: Checkpoint, trust_remote_code: bool) -> tuple[Any, Any]:
    """Returns transformers' config and model class for the checkpoint, or raises `Unsupported`."""
    if checkpoint.gguf_file:
        raise Unsupported("transformers would run it, but only from a folder of safetensors")
    if checkpoint.quantization is not None:
        raise Unsupported("transformers would run it, but not quantised; load the original and pass `quant`")
    config_class, model_class = _classes(checkpoint, trust_remote_code)
    config = config_class.from_dict(_settings(checkpoint))
    if config.is_encoder_decoder:
        raise Unsupported("it has an encoder")
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Unsupported(f"it has layers of the type {min(others)}")
    if getattr(model_class, "_is_stateful", False):
        raise Unsupported("it has recurrent layers")
    if not uses_interface(model_class):
        raise Unsupported("its attention bypasses transformers' attention interface")
    return text if model_class.config_class is type(text) else config, model_class


def contexts_of(config: Any) -> Contexts:
    """Returns the default and the longest context.

    LongRoPE rotates all keys differently once a sequence passes the original length, which no cache can follow.
    """
    text = config.get_text_config()
    positions = {"max_position_embeddings": getattr(text, "max_position_embeddings", None)}
    stated = Config(positions, "config.json").count("max_position_embeddings", 2048)
    rope = getattr(text, "rope_parameters", None) or {}
    sections = [rope, *(section for section in rope.values() if isinstance(section, dict))]
    if limits := [s["original_max_position_embeddings"] for s in sections if s.get("rope_type") == "longrope"]:
        shortest = int(min([stated, *limits]))
        return Contexts(default=shortest, longest=shortest)
    return stretched_contexts(Config(rope.get("full_attention") or rope, "config.json"), stated)
