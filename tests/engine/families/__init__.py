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
    return write_model(folder, family=family.partition(":")[0], **FAMILIES[family] | changes)


def write_wrapper(folder, family, **saving):
    """Writes the family's multimodal checkpoint, and returns transformers' model of it."""
    torch.manual_seed(0)
    settings = WRAPPERS[family]
    text = {"model_type": family.partition(":")[0]} | SETTINGS | FAMILIES[family] | settings.get("text_config", {})
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings | {"text_config": text}))
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager")
    perturbed(model).save_pretrained(folder, **saving)
    write_tokenizer(folder)
    return model.eval()
