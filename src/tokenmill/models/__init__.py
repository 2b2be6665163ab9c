"""Model families: one short file each, over shared layers. Each module here that defines one is found by itself."""

import functools

from ..checkpoints import Checkpoint, Config
from ..discovery import subclasses_in
from .base import Model
from .bert import Bert, is_encoder
from .decoder import Decoder
from .llama import Llama
from .mtp import MTPHead
from .refused import refuse_by_name


@functools.cache
def _families() -> dict[str, type[Decoder]]:
    found = subclasses_in(__name__, Decoder, "names")  # type: ignore[type-abstract]
    return {name: family for family in found for name in family.names}


def architectures(config: Config) -> list[str]:
    return config.items("architectures", str) or [config.text("model_type")]


def _names_of(config: Config) -> list[str]:
    """A decoder without its head, or with a classifier in its place, belongs to the family of its `model_type`."""
    names = architectures(config)
    is_headless = names[0].endswith(("Model", "ForSequenceClassification")) and "auto_map" not in config
    return [*names, config.text("model_type", "")] if is_headless else names


def family_of(config: Config) -> type[Decoder] | None:
    """Returns the family that runs a config natively, if there is one."""
    refuse_by_name(config)
    inner = _families().get(config.section("text_config").text("model_type", ""))
    if inner and {*architectures(config)} & {*inner.wrappers}:
        return inner
    return next(filter(None, map(_families().get, _names_of(config))), None)


def model_for(checkpoint: Checkpoint, trust_remote_code: bool = False) -> Model:
    """Returns the model that the checkpoint's config describes, checked but not yet loaded."""
    if (early := checkpoint.config_before_download()) and (family := family_of(early)):
        family(early)
    if is_encoder(checkpoint.config):
        return Bert(checkpoint.config)
    if family := family_of(checkpoint.config):
        return family(checkpoint.config)
    name = architectures(checkpoint.config)[0]
    try:
        from .transformers_backend.model import TransformersModel
    except ImportError as error:
        raise ValueError(f"the architecture {name} is not supported by tokenmill alone; {error}") from error
    return TransformersModel(checkpoint, name, trust_remote_code)


__all__ = ["Bert", "Decoder", "Llama", "MTPHead", "Model", "architectures", "family_of", "model_for"]
