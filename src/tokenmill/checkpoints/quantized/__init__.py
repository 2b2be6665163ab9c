"""Quantised safetensors checkpoints, read at their own bit width. A module for each maker's layout."""

from collections.abc import Callable

from ..config import Config
from ..tensors import SafeTensors, Tensors
from .compressed import CompressedTensors
from .fastdeploy import FastDeploy
from .fp8 import BlockFP8
from .gptq import AWQ, GPTQ
from .native import METHOD, Native
from .scheme import QuantizedTensors, Scheme, choice

_SCHEMES: dict[str, Callable[[Config], Scheme]] = {
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFP8,
    "gptq": GPTQ,
    METHOD: Native,
}


def settings_of(config: Config) -> Config | None:
    """The part of config.json that describes the quantisation, if there is one."""
    holders, keys = (config, config.section("text_config")), ("quantization_config", "compression_config")
    return next((holder.section(key) for holder in holders for key in keys if holder.section(key).values), None)


def reader_for(config: Config) -> Callable[[SafeTensors], Tensors]:
    """What presents a checkpoint's files as its float twin's. Refuses unsupported settings before any download."""
    if (settings := settings_of(config)) is None:
        return lambda files: files
    if "quant_method" not in settings and {"moe_quant_type", "quantization"} & settings.values.keys():
        scheme: Scheme = FastDeploy(settings, config)
    else:
        scheme = _SCHEMES[choice(settings, "quant_method", list(_SCHEMES))](settings)
    return lambda files: QuantizedTensors(files, scheme)


__all__ = ["reader_for", "settings_of"]
