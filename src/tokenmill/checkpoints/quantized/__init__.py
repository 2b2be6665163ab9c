"""Quantised safetensors checkpoints, read at their own bit width. Each quantiser's layout has a module."""

from collections.abc import Callable
from pathlib import Path

from ..config import Config
from ..safetensors import SafeTensors
from ..tensors import Tensors
from .compressed import CompressedTensors
from .fastdeploy import FastDeploy
from .fp4 import MXFP4Experts
from .fp8 import BlockFP8
from .gptq import AWQ, GPTQ
from .modelopt import ModelOpt
from .native import METHOD, STEM, Native
from .scheme import QuantizedTensors, Scheme, choice

_SCHEMES: dict[str, Callable[[Config], Scheme]] = {
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFP8,
    "gptq": GPTQ,
    "modelopt": ModelOpt,
    "modelopt_fp4": ModelOpt,
    "mxfp4": lambda settings: MXFP4Experts(),
    METHOD: Native,
}
_QUANTIZER_FILES = ["quantize_config.json", "quant_config.json"]  # AutoGPTQ's and AutoAWQ's, though either uses both
_MODELOPT_FILE = "hf_quant_config.json"
SETTINGS_FILES = [*_QUANTIZER_FILES, _MODELOPT_FILE]
_AWQ_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}


def _in_config(config: Config) -> Config | None:
    holders = (config, config.section("text_config"))
    keys = ("quantization_config", "compression_config")
    return next((holder.section(key) for holder in holders for key in keys if holder.section(key).values), None)


def _in_quantizer_file(folder: Path) -> Config | None:
    files = (Config.read(folder / name, optional=True) for name in _QUANTIZER_FILES)
    if (own := next((file for file in files if file.values), None)) is None:
        return None
    method = "awq" if own.values.keys() & {*_AWQ_SPELLINGS, "zero_point"} else "gptq"
    values = {_AWQ_SPELLINGS.get(key, key): value for key, value in own.values.items()}
    return Config({"quant_method": method} | values, own.origin)


def _in_modelopt_file(folder: Path) -> Config | None:
    file = Config.read(folder / _MODELOPT_FILE, optional=True)
    own = file.section("quantization") if "quantization" in file else file
    return Config(own.values | {"quant_method": "modelopt"}, file.origin) if own.text("quant_algo", "") else None


def _refuse_mlx(config: Config) -> None:
    """Refuses MLX's checkpoints, which no `quantization_config` marks."""
    if isinstance(mlx := config.values.get("quantization"), dict) and "bits" in mlx:
        raise ValueError(f"quantization in {config.origin} describes MLX's quantised weights, which are not supported")


def settings_of(config: Config, folder: Path) -> Config | None:
    """Returns the checkpoint's quantisation config, if any. config.json outranks a quantiser's own file."""
    if (settings := _in_config(config)) is None:
        _refuse_mlx(config)
        return _in_modelopt_file(folder) or _in_quantizer_file(folder)
    if "quant_algo" in settings:  # ModelOpt's early releases name no method
        settings = Config({"quant_method": "modelopt"} | settings.values, settings.origin)
    method = str(settings.values.get("quant_method", "")).lower()
    own = _in_quantizer_file(folder) if method in ("awq", "gptq", "") else None
    if own is None or method not in ("", own.text("quant_method").lower()):
        return settings
    return Config(own.values | settings.values, f"{settings.origin} with {Path(own.origin).name}")


def weight_stems(settings: Config | None) -> list[str]:
    """Returns what the files of weights may be called, before their suffix, in order of priority."""
    if settings is None:
        return ["model"]
    if settings.values.get("quant_method") == METHOD:
        return [STEM, "model"] if settings.count("version") == 1 else [STEM]
    named = settings.text("model_file_base_name", "")
    gptq = f"gptq_model-{settings.values.get('bits')}bit"
    return [*filter(None, [Path(named).name]), f"{gptq}-{settings.values.get('group_size')}g", gptq, "model"]


def reader_for(settings: Config | None, config: Config) -> Callable[[SafeTensors], Tensors]:
    """Returns what presents the files as a float checkpoint, and refuses unsupported settings before any download."""
    if settings is None:
        return lambda files: files
    if (
        "quant_method" not in settings
        and {"moe_quant_type", "dense_quant_type", "quantization"} & settings.values.keys()
    ):
        scheme: Scheme = FastDeploy(settings, config)
    else:
        scheme = _SCHEMES[choice(settings, "quant_method", list(_SCHEMES))](settings)
    return lambda files: QuantizedTensors(files, scheme, settings)


__all__ = ["SETTINGS_FILES", "reader_for", "settings_of", "weight_stems"]
