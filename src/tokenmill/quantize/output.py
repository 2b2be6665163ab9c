"""Writes a checkpoint's files."""

import abc
import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..checkpoints import Checkpoint, Tensors
from ..checkpoints.layout import COMPANIONS, INDEX_SUFFIX, SUFFIX
from ..checkpoints.quantized.native import METHOD, STEM, encoded, version_for
from ..checkpoints.safetensors import SafeTensors, copy_alone
from ..formats import CodedMatrix
from .recipe import Recipe

SHARD_BYTES = 512 << 20  # a shard is held in memory until it is written


def write_json(file: Path, values: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")


def copy_companions(source: Path, target: Path) -> None:
    """Copies the tokenizer's files, the chat templates and the licence."""
    for path in {path for pattern in COMPANIONS for path in source.glob(pattern)}:
        if path.is_dir():
            shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(path, target / path.name)


class ShardWriter:
    """Writes tensors into safetensors shards of about `SHARD_BYTES`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.total_bytes = 0
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = 0
        self._written: list[list[str]] = []  # each shard's names

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._write()
        self._pending |= tensors
        self._pending_bytes += size
        self.total_bytes += size

    def copy(self, source: SafeTensors, name: str) -> None:
        """Adds a tensor as it is stored. One that would fill a shard never comes into memory whole."""
        entry = source.entry(name)
        if entry.nbytes <= SHARD_BYTES and isinstance(entry.dtype, torch.dtype):
            self.add({name: source.peek(name)})
            return
        copy_alone(name, entry, self._folder / str(len(self._written)))
        self._written.append([name])
        self.total_bytes += entry.nbytes

    def _write(self) -> None:
        file = self._folder / str(len(self._written))
        try:
            save_file(self._pending, file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"could not write into {self._folder}: {error}") from None
        file.chmod(self._folder.stat().st_mode & 0o666)  # as the umask has it; the library makes its files private
        self._written.append(list(self._pending))
        self._pending = {}
        self._pending_bytes = 0

    def finish(self) -> None:
        """Writes the last shard, gives all their final names, and adds an index if there are several."""
        self._write()
        count = len(self._written)
        weight_map = dict[str, str]()
        for index, names in enumerate(self._written):
            shard = STEM + ("" if count == 1 else f"-{index + 1:05}-of-{count:05}") + SUFFIX
            (self._folder / str(index)).rename(self._folder / shard)
            weight_map |= dict.fromkeys(names, shard)
        if count > 1:
            index_values = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            write_json(self._folder / (STEM + INDEX_SUFFIX), index_values)


class Output(abc.ABC):
    """Takes a model's matrices as they are quantised, and then the rest of it."""

    context: int  # the most tokens that the written model takes

    @property
    @abc.abstractmethod
    def total_bytes(self) -> int:
        """The size of the tensors so far."""

    @abc.abstractmethod
    def add(self, coded: Mapping[str, CodedMatrix]) -> None:
        """Adds the quantised matrices of one layer, or of the model's ends."""

    @abc.abstractmethod
    def finish(self, source: Tensors, replaced: Collection[str], calibration_tokens: int) -> None:
        """Adds the tensors of `source` but those that the matrices have `replaced`, and all that is not a tensor."""


class FolderOutput(Output):
    """A checkpoint in our own stored format."""

    def __init__(self, folder: Path, recipe: Recipe, checkpoint: Checkpoint, context: int) -> None:
        self.context = context
        self._folder = folder
        self._recipe = recipe
        self._source_folder = checkpoint.folder
        self._shards = ShardWriter(folder)

    @property
    def total_bytes(self) -> int:
        return self._shards.total_bytes

    def add(self, coded: Mapping[str, CodedMatrix]) -> None:
        for name, matrix in coded.items():
            self._shards.add(encoded(name, matrix))

    def finish(self, source: Tensors, replaced: Collection[str], calibration_tokens: int) -> None:
        assert isinstance(source, SafeTensors)
        for kept in sorted(source.entries.keys() - replaced):
            self._shards.copy(source, kept)
        self._shards.finish()
        copy_companions(self._source_folder, self._folder)
        recipe = self._recipe
        config = json.loads((self._source_folder / "config.json").read_bytes())
        config.pop("transformers_weights", None)  # the name of the source's file
        config["quantization_config"] = {
            "quant_method": METHOD,
            "version": version_for([recipe.quant, recipe.experts]),
            "quant": recipe.quant,
            "experts": recipe.experts,
            "calibration_tokens": calibration_tokens,
        }
        write_json(self._folder / "config.json", config)
