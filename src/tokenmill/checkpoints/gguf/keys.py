"""What a GGUF file says about its model: the metadata under the architecture's prefix, and the table of tensors."""

import copy
import reprlib
from collections.abc import Mapping
from typing import Any

import torch

from ..config import Config
from .container import Entry

Entries = Mapping[str, Entry]


class Keys:
    """Checked access to a file's settings. Keys are given without their prefix, as in "attention.head_count"."""

    def __init__(self, metadata: Config, entries: Entries, *, downloaded: bool = True) -> None:
        self.metadata = metadata
        self.entries = entries
        self.origin = metadata.origin
        self.prefix = metadata.text("general.architecture")
        self.setting_tensors: set[str] = set()  # that `factors` has read, and that are therefore no weights
        self._downloaded = downloaded

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Keys":
        """Returns a view of the same file in which absent keys have these values."""
        keys = copy.copy(self)
        keys.metadata = self.metadata.with_defaults({f"{self.prefix}.{key}": value for key, value in defaults.items()})
        return keys

    def __contains__(self, key: str) -> bool:
        return f"{self.prefix}.{key}" in self.metadata

    def get(self, key: str) -> Any:
        """Returns a value, or None if it is absent or 0, which writers put for what a model does not have."""
        return self.metadata.values.get(f"{self.prefix}.{key}") or None

    def count(self, key: str, *default: int) -> int:
        return self.metadata.count(f"{self.prefix}.{key}", *default)

    def integer(self, key: str, *default: int) -> int:
        return self.metadata.integer(f"{self.prefix}.{key}", *default)

    def positive(self, key: str, *default: float) -> float:
        return self.metadata.positive(f"{self.prefix}.{key}", *default)

    def flag(self, key: str, default: bool) -> bool:
        return self.metadata.flag(f"{self.prefix}.{key}", default)

    def refuse(self, key: str) -> ValueError:
        found = reprlib.repr(self.metadata.values.get(f"{self.prefix}.{key}"))
        return ValueError(f"{self.prefix}.{key} in {self.origin} is {found}, which is not supported")

    @property
    def num_layers(self) -> int:
        """The number of blocks, without those at the end that serve multi-token prediction."""
        if (layers := self.count("block_count") - self.integer("nextn_predict_layers", 0)) < 1:
            raise self.refuse("nextn_predict_layers")
        return layers

    def by_layer(self, key: str, *default: int) -> list[int]:
        """Returns an integer for each of `num_layers`, from an array of integers or flags, or from a single one."""
        name = f"{self.prefix}.{key}"
        listed = self.metadata.values.get(name)
        if not isinstance(listed, list):
            return [self.integer(key, *default)] * self.num_layers
        if len(listed) not in (self.num_layers, self.count("block_count")):
            raise ValueError(f"{name} in {self.origin} has {len(listed)} values for {self.num_layers} layers")
        values = (int(value) if type(value) is bool else value for value in listed[: self.num_layers])
        return [Config({name: value}, self.origin).integer(name) for value in values]

    def uniform(self, key: str, *default: int) -> int:
        """Returns a count that may be given by layer. It must be the same in all layers where it is not 0."""
        if not isinstance(self.get(key), list):
            return self.count(key, *default)
        counts = set(self.by_layer(key)) - {0}
        if len(counts) != 1:
            raise self.refuse(key)
        return counts.pop()

    def sliding_layers(self, period: int) -> list[bool]:
        """Returns whether each layer has a sliding window. Unless the file says otherwise, each `period`th has none."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.get(key), list):
            return [bool(slides) for slides in self.by_layer(key)]
        period = self.count(key, period)
        has_window = bool(self.get("attention.sliding_window"))
        return [has_window and (layer + 1) % period != 0 for layer in range(self.num_layers)]

    def block_shape(self, tensor: str, ndim: int) -> tuple[int, ...] | None:
        """Returns the shape of a tensor in the first block that has it, for a size that some files have no key for."""
        names = (f"blk.{index}.{tensor}" for index in range(self.count("block_count")))
        entry = next((self.entries[name] for name in names if name in self.entries), None)
        if entry and len(entry.shape) > ndim:
            raise ValueError(f"{entry} has shape {list(entry.shape)}, but must have {ndim} dimensions")
        return entry and (1,) * (ndim - len(entry.shape)) + entry.shape

    def factors(self, tensor: str, size: int) -> list[float]:
        """Reads a setting that is stored as a tensor of positive floats. Before the download, all are taken as 1."""
        if tensor not in self.entries:
            raise ValueError(f"{self.origin} lacks the tensor {tensor}")
        entry = self.entries[tensor]
        self.setting_tensors.add(tensor)
        if entry.shape == (size,):
            values = entry.read(0, 1) if self._downloaded else torch.ones(1, size)
            if isinstance(values, torch.Tensor) and ((values > 0) & values.isfinite()).all():
                return values[0].tolist()
        raise ValueError(f"{entry} must hold {size} positive floats")
