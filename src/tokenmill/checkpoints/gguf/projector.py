"""An mmproj file, which holds a GGUF model's vision tower, presented as the checkpoint that it was converted from."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ...formats import Stored
from ..config import Config
from ..tensors import Tensors
from .container import Entry, read_model
from .keys import Keys
from .projectors import KINDS, Kind, Source
from .tensors import finite, squeezed
from .transforms import as_floats


def _with_mlp_in_order(entries: dict[str, Entry], width: int) -> dict[str, Entry]:
    """Early converters exchanged the names of an MLP's up and down."""
    down = entries.get("v.blk.0.ffn_down.weight")
    if down is None or down.shape[-1] != width or down.shape[0] == width:
        return entries
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(word, word) for word in name.split(".")): entry for name, entry in entries.items()}


class Projector(Tensors):
    """`config` stands for config.json, and `settings` for preprocessor_config.json."""

    def __init__(self, file: Path, text: Config) -> None:
        """`text` is the config of the language model."""
        metadata, entries = read_model(file)
        if metadata.text("general.architecture", "") != "clip" or not metadata.flag("clip.has_vision_encoder", False):
            raise ValueError(f"{file} is no mmproj file with a vision tower")
        name = metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", "mlp"))
        if name not in KINDS:
            raise ValueError(f"{file} has the projector type {name!r:.50}; supported are {', '.join(KINDS)}")
        self._kind: Kind = KINDS[name]
        model_type = text.text("model_type")
        wrapper = next((outer for inner, outer in self._kind.wrappers.items() if model_type.startswith(inner)), None)
        if wrapper is None or metadata.count("clip.vision.projection_dim") != text.count("hidden_size"):
            raise ValueError(f"{file} is the projector of another model")
        self._entries = _with_mlp_in_order(entries, metadata.count("clip.vision.embedding_length"))
        keys = Keys(metadata, self._entries)
        keys.prefix = "clip.vision"
        outer, vision, settings = self._kind.describe(keys)
        self.config = Config({"model_type": wrapper, "vision_config": vision, **outer}, str(file))
        normalization = {
            "image_mean": metadata.values.get("clip.vision.image_mean"),
            "image_std": keys.get("image_std"),
        }
        self.settings = Config(normalization | settings, str(file))
        self._sources = self._kind.sources(keys)
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def unread(self) -> list[str]:
        return sorted(self._sources.keys() - self._read)

    def _stored(self, name: str, shape: Sequence[int]) -> Stored:
        if name not in self._sources:
            raise ValueError(f"{self.config.origin} lacks the tensor for {name}")
        self._read.add(name)
        source: Source = self._sources[name]
        entries = [self._entries[stored] for stored in source.stored]
        parts = [finite(entry.read(0, entry.rows), entry) for entry in entries]
        if source.restore is None and entries[0].shape == tuple(shape) and len(shape) == 2:
            return parts[0]
        floats = [as_floats(part).view(entry.shape) for part, entry in zip(parts, entries, strict=True)]
        try:
            tensor = source.restore(*floats) if source.restore else floats[0]
        except (RuntimeError, IndexError):  # torch's errors for shapes that do not fit
            tensor = None
        if tensor is None or squeezed(tensor.shape) != squeezed(shape):
            raise ValueError(f"{entries[0]} has shape {list(entries[0].shape)}, but the metadata implies {list(shape)}")
        return tensor.reshape(tuple(shape))

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        return as_floats(self._stored(name, shape))

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        return self._stored(name, shape)
