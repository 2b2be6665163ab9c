"""GGUF files, presented as the transformers checkpoints that they were converted from."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..config import Config
from ..storage import RemoteFile, TensorInfo
from ..tensors import Tensors
from .architecture import Architecture
from .architectures import describe
from .container import merge_parts, part_names, read_header, read_model
from .keys import Keys
from .tensors import GgufTensors
from .vocabulary import Vocabulary

# From the keys under `general.sampling` to those of generation_config.json.
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _inventory_of(keys: Keys, architecture: Architecture) -> list[TensorInfo]:
    """Lists the tensors that are read, with the bytes that they take in memory."""
    return [
        TensorInfo(
            name=name,
            shape=entry.shape,
            nbytes=int(math.prod(entry.shape) * entry.type.format.bits_per_weight / 8),
            is_float=not entry.type.format.bits,
        )
        for name, entry in keys.entries.items()
        if not name.startswith(architecture.skipped)
    ]


def _vocabulary_of(keys: Keys) -> Vocabulary:
    embedding = keys.entries["token_embd.weight"]
    vocabulary = Vocabulary(keys.metadata, embedding.rows)
    if (tokens := len(vocabulary.tokens)) > embedding.rows:
        raise ValueError(f"{embedding} has {embedding.rows} rows, too few for {tokens} tokens")
    return vocabulary


class Preview(NamedTuple):
    config: Config  # but for the settings that are stored as tensors
    inventory: list[TensorInfo]


def preview(parts: Sequence[RemoteFile]) -> Preview:
    """Describes a model that is not downloaded, and refuses whatever its headers alone show."""
    headers = []
    for file, opening in parts:
        with opening as stream:
            headers.append(read_header(file, stream))
    keys = Keys(*merge_parts(headers), downloaded=False)
    architecture, config = describe(keys)
    GgufTensors(keys, architecture, config)
    _vocabulary_of(keys).definition()
    return Preview(config=config, inventory=_inventory_of(keys, architecture))


class Gguf:
    """A model in GGUF. Given one file of a split model, it finds the others."""

    def __init__(self, file: Path) -> None:
        metadata, self.entries = read_model(file)
        self._keys = Keys(metadata, self.entries)
        self._architecture, self.config = describe(self._keys)
        self.vocabulary = _vocabulary_of(self._keys)
        defaults = {ours: metadata.values.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
        defaults["suppress_tokens"] = metadata.items("tokenizer.ggml.suppress_tokens", int)
        self.generation = Config(defaults | {"eos_token_id": self.vocabulary.end_ids}, metadata.origin)

    def inventory(self) -> list[TensorInfo]:
        return _inventory_of(self._keys, self._architecture)

    def tensors(self) -> Tensors:
        return GgufTensors(self._keys, self._architecture, self.config)


__all__ = ["SAMPLING", "Gguf", "Preview", "part_names", "preview"]
