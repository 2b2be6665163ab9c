"""Settings of a tiny model of each family, gathered from the `FAMILIES` of every module here.

Windows and chunks are shorter than the prompts of the tests. A key is a `model_type`, and a second model of one type
adds a label to it, as in "phi3:longrope".
"""

from tokenmill.discovery import modules_of

from ..tiny import write_model

FAMILIES = {name: settings for module in modules_of(__name__) for name, settings in module.FAMILIES.items()}
_UNROTATED = {name for module in modules_of(__name__) for name in getattr(module, "UNROTATED", ())}


def rotates(family):
    return family not in _UNROTATED


def has_experts(family):
    return any(key in FAMILIES[family] for key in ("num_local_experts", "num_experts", "n_routed_experts", "moe_k"))


def write_family(folder, family, **changes):
    return write_model(folder, family=family.partition(":")[0], **FAMILIES[family] | changes)
