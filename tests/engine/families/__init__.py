"""Settings of a tiny model of each family, gathered from the `FAMILIES` of every module here.

Windows and chunks are shorter than the prompts of the tests. A key is a `model_type`, and a second model of one type
adds a label to it, as in "phi3:longrope".

A module may also have `UNROTATED`, its families without RoPE, and `WRAPPERS`, which gives for a family the
`model_type` and the settings of a multimodal model around it. Its `text_config` holds changes to the family's settings.
"""

import copy

import torch
import transformers

from tokenmill.discovery import modules_of

from ..tiny import SETTINGS, perturbed, write_model, write_tokenizer

FAMILIES = {name: settings for module in modules_of(__name__) for name, settings in module.FAMILIES.items()}
WRAPPERS = {name: one for module in modules_of(__name__) for name, one in getattr(module, "WRAPPERS", {}).items()}
_UNROTATED = {name for module in modules_of(__name__) for name in getattr(module, "UNROTATED", ())}


def rotates(family):
    return family not in _UNROTATED


def has_experts(family):
    return any(FAMILIES[family].get(key) for key in ("num_local_experts", "num_experts", "n_routed_experts", "moe_k"))


def write_family(folder, family, **changes):
    kind = family.partition(":")[0]
    if transformers.CONFIG_MAPPING[kind] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return write_model(folder, family=kind, **copy.deepcopy(FAMILIES[family]) | changes)
    write_wrapper(folder, family, **changes)  # transformers has this family's head only in its wrapper
    return folder


def write_wrapper(folder, family, dtype=torch.float32, original=True, **changes):
    """Writes the family's multimodal checkpoint, and returns transformers' model of it.

    With `original`, tensors have the names of the published checkpoints.
    """
    torch.manual_seed(0)
    settings = WRAPPERS[family]
    text = {"model_type": family.partition(":")[0]} | SETTINGS | FAMILIES[family] | settings.get("text_config", {})
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings | {"text_config": text | changes}))
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    if dtype != torch.float32:  # a cast would warn of Llama 4's complex buffers
        model.to(dtype)
    perturbed(model).save_pretrained(folder, save_original_format=original)
    write_tokenizer(folder)
    return model.eval()
