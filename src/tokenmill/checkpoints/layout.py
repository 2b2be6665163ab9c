"""Decides which files make up a checkpoint. Each function takes the names of all files, cached or not."""

import fnmatch
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .config import Config
from .pooling import POOLING_FILES
from .quantized import SETTINGS_FILES, weight_stems

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"

_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"]
# These are needed only without tokenizer.json.
_TOKENIZER_PARTS = ["tokenizer.model", "qwen.tiktoken", "vocab.json", "merges.txt"]
PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]
# What a quantised copy of a model takes along.
COMPANIONS = [
    "generation_config.json",
    "tokenizer*",
    "qwen.tiktoken",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "*chat_template*",
    *PROCESSOR_FILES,
    "LICENSE*",
    "NOTICE*",
]
_SMALL_FILES = [
    "config.json",
    *SETTINGS_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    *POOLING_FILES,
    *PROCESSOR_FILES,
    "LICENSE*",
    "NOTICE*",
]
# Without one of these, a model would run and give other answers. transformers fetches them all.
ESSENTIAL = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja", "adapter_config.json"]
ESSENTIAL += POOLING_FILES


class Shards(NamedTuple):
    """One set of weights."""

    names: list[str]  # of its files
    weight_map: dict[str, str]  # the file of each tensor, if there is an index


def names_in(folder: Path) -> set[str]:
    return {file.name for file in folder.iterdir() if file.is_file()}


def small_files(names: Collection[str]) -> list[str]:
    """Returns the files that are needed before the weights: configs, indexes and the tokenizer."""
    patterns = _SMALL_FILES + ([] if "tokenizer.json" in names else _TOKENIZER_PARTS)
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX) and "/" not in name]
    return indexes + [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def has_tokenizer(names: Collection[str]) -> bool:
    whole = {"tokenizer.json", "tokenizer.model", "qwen.tiktoken"}
    return bool(whole & {*names}) or {"vocab.json", "merges.txt"} <= {*names}


def refuse_adapter(model: str, names: Collection[str]) -> None:
    if found := [name for name in _ADAPTER if name in names]:
        raise ValueError(
            f"{model} holds a LoRA or other adapter ({', '.join(found)}). Name its base model as the model, and the "
            "adapter in `lora` (--lora), or move those files away to run the weights as they are"
        )


def _indexed(folder: Path, index: str) -> Shards:
    section = Config.read(folder / index).section("weight_map")
    weight_map = {tensor: section.text(tensor) for tensor in section.values}
    names = sorted(set(weight_map.values()))
    if not names:
        raise ValueError(f"{folder / index} lists no tensors in its weight_map")
    if strays := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{folder / index} names {strays[0]}, which is outside its folder")
    return Shards(names=names, weight_map=weight_map)


def _sets_named(stem: str, folder: Path, names: Collection[str]) -> list[Shards]:
    """Returns the weights named `stem`. Saving a model again leaves the earlier index or single file behind."""
    single = [Shards(names=[stem + SUFFIX], weight_map={})] if stem + SUFFIX in names else []
    if stem + INDEX_SUFFIX not in names:
        return single
    sharded = _indexed(folder, stem + INDEX_SUFFIX)
    missing = [name for name in sharded.names if name not in names]
    if stem + SUFFIX in sharded.names or not single:
        if missing:
            raise FileNotFoundError(f"{folder / missing[0]} is missing")
        return [sharded]
    return single if missing else [*single, sharded]


def weight_sets(folder: Path, names: Collection[str], config: Config, quantization: Config | None) -> list[Shards]:
    """Returns the model's weight files. There are two sets if it has been saved both whole and in shards."""
    stems = weight_stems(quantization)
    if chosen := config.text("transformers_weights", ""):
        if Path(chosen).name != chosen:
            raise ValueError(f"transformers_weights in {config.origin} names {chosen}, which is outside its folder")
        stems = [chosen.removesuffix(INDEX_SUFFIX).removesuffix(SUFFIX)]
    for stem in stems:
        if sets := _sets_named(stem, folder, names):
            return sets
    others = sorted(name for name in names if name.endswith(SUFFIX) and "/" not in name)
    if quantization and len(others) == 1:  # early GPTQ and AWQ files are named for the model and their settings
        return [Shards(names=others, weight_map={})]
    hint = ""
    if others:
        hint = f"; rename the file that holds the weights, such as {others[0]}"
    elif pickles := sorted(name for name in names if name.endswith((".bin", ".pt", ".pth")) and "model" in name):
        hint = f"; {pickles[0]} is a pickle, which is never loaded: convert it to safetensors"
    raise FileNotFoundError(f"{folder / stems[-1]}{SUFFIX} is missing{hint}")
