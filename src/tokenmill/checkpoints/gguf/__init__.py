"""GGUF files, presented as the transformers checkpoints that they were converted from."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from ..config import Config
from ..storage import TensorInfo, WeightFile
from ..tensors import Tensors
from .architectures import describe
from .container import merge_parts, part_names, read_header, read_model
from .keys import Entries, Keys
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


def _inventory_of(entries: Entries) -> list[TensorInfo]:
    return [
        TensorInfo(name=name, shape=entry.shape, nbytes=entry.stop - entry.start, is_float=not entry.type.format.bits)
        for name, entry in entries.items()
    ]


def preview(parts: Sequence[tuple[WeightFile, AbstractContextManager[IO[bytes]]]]) -> list[TensorInfo]:
    """Lists the tensors of a model that is not downloaded, and refuses whatever its headers alone show."""
    headers = []
    for file, opening in parts:
        with opening as stream:
            headers.append(read_header(file, stream))
    metadata, entries = merge_parts(headers)
    keys = Keys(metadata, entries, downloaded=False)
    GgufTensors(keys, *describe(keys))
    Vocabulary(metadata).definition()
    return _inventory_of(entries)


class Gguf:
    """A model in GGUF. Given one file of a split model, it finds the others."""

    def __init__(self, file: Path) -> None:
        metadata, self.entries = read_model(file)
        self._keys = Keys(metadata, self.entries)
        self._architecture, self.config = describe(self._keys)
        self.vocabulary = Vocabulary(metadata)
        if (tokens := len(self.vocabulary.tokens)) > (embedding := self.entries["token_embd.weight"]).rows:
            raise ValueError(f"{embedding} has {embedding.rows} rows, too few for {tokens} tokens")
        defaults = {ours: metadata.values.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
        self.generation = Config(defaults | {"eos_token_id": self.vocabulary.end_ids}, metadata.origin)

    def inventory(self) -> list[TensorInfo]:
        return _inventory_of(self.entries)

    def tensors(self) -> Tensors:
        return GgufTensors(self._keys, self._architecture, self.config)


__all__ = ["SAMPLING", "Gguf", "part_names", "preview"]
