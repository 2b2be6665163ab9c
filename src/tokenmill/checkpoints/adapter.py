"""A LoRA adapter in PEFT's format."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path

import torch

from .config import Config
from .files import hub_repository
from .names import parse_name
from .quantized.scheme import ModulePattern
from .safetensors import SafeTensors

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_MOST_RANK = 1024
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Wrappers, and releases of transformers, put the language model in different places.
_ROOT = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "layer_replication", "target_parameters"),
    *("alora_invocation_tokens", "trainable_token_indices", "arrow_config"),
)
# With these, the adapter belongs to base weights that its initialisation has changed.
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def _folder_of(source: str | os.PathLike[str], progress: bool) -> Path:
    if (path := Path(source).expanduser()).is_dir():
        return path
    if not isinstance(source, str) or (named := parse_name(source)) is None or named.is_gguf:
        raise FileNotFoundError(f"there is no folder {os.fspath(source)!r}, which should hold a LoRA adapter")

    def own_files(names: Collection[str]) -> list[str]:
        return [name for name in (_CONFIG, _WEIGHTS) if name in names]

    return hub_repository(named, own_files, [_CONFIG, _WEIGHTS], progress).folder


def _check_plain(config: Config) -> None:
    config.choice("peft_type", ["LORA"], "LORA")
    config.choice("bias", ["none"], "none")
    if variant := next((key for key in _VARIANTS if config.values.get(key)), None):
        raise ValueError(f"{variant} in {config.origin} is not supported; merge the adapter with merge_and_unload()")
    if str(start := config.values.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE):
        raise ValueError(
            f"init_lora_weights in {config.origin} is {start}, which changes the base weights; save the adapter with "
            "path_initial_model_for_weight_conversion"
        )


class Adapter:
    """It is checked when it is opened, and its matrices are read as the model asks for them."""

    def __init__(self, source: str | os.PathLike[str], progress: bool = False) -> None:
        self.folder = _folder_of(source, progress)
        self._config = Config.read(self.folder / _CONFIG)
        _check_plain(self._config)
        if not (file := self.folder / _WEIGHTS).is_file():
            raise FileNotFoundError(f"{file} is missing; adapter_model.bin is a pickle, which is never loaded")
        self._tensors = SafeTensors([file], str(file))
        self._names: dict[tuple[str, str], str] = {}  # by module and factor
        for name in self._tensors.entries:
            if (parts := _TENSOR.fullmatch(name)) is None:
                raise self._unusable(name)
            self._names[_ROOT.sub("", parts[1]), parts[2]] = name
        if not self._names:
            raise ValueError(f"{file} holds no tensors")

    def files(self) -> list[Path]:
        return [self.folder / _WEIGHTS, self.folder / _CONFIG]

    def _unusable(self, name: str) -> ValueError:
        return ValueError(
            f"the adapter {self.folder} holds {name}, which this model has no place for. An adapter may change the "
            "dense projections in the layers of its own base model; otherwise merge it with PEFT's merge_and_unload()"
        )

    def _scale(self, module: str, rank: int) -> float:
        alphas = self._config.section("alpha_pattern")
        key = next((key for key in alphas.values if ModulePattern(alphas, rf"(.*\.)?({key})$").matches(module)), None)
        alpha = self._config.positive("lora_alpha", 8) if key is None else alphas.positive(key)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora", False) else rank)

    def factors(self, module: str, shape: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns float32 A [rank, in_features] and B [out_features, rank], whose product adds to the module's weight.

        Returns None if the adapter leaves the module alone.
        """
        a, b = (self._names.get((_ROOT.sub("", module), factor)) for factor in "AB")
        if a is None or b is None:
            return None
        stored = [self._tensors.entry(name).shape for name in (a, b)]
        rank = stored[0][0] if stored[0] else 0
        if stored != [(rank, shape[1]), (shape[0], rank)] or not 0 < rank <= _MOST_RANK:
            raise ValueError(
                f"the adapter {self.folder} does not fit this model: {module} is {list(shape)}, and its factors are "
                f"{list(stored[1])} and {list(stored[0])}, whose rank must be from 1 to {_MOST_RANK}"
            )
        scale = self._scale(_TENSOR.sub(r"\1", a), rank)
        return self._tensors.read(a, stored[0]).float(), self._tensors.read(b, stored[1]).float() * scale

    def check_used(self) -> None:
        """Raises ValueError for a matrix that the model did not ask for, since the answers would be others."""
        if unread := self._tensors.unread():
            raise self._unusable(unread[0])
