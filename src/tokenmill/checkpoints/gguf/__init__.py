"""GGUF files, presented as the transformers checkpoints that they were converted from."""

from pathlib import Path

from ..config import Config
from ..tensors import Tensors
from .architectures import describe
from .container import part_names, read_model
from .tensors import GgufTensors
from .vocabulary import Vocabulary

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Gguf:
    """Given one file of a split model, it finds the others."""

    def __init__(self, file: Path) -> None:
        metadata, self.entries = read_model(file)
        self._architecture, self.config = describe(metadata, self.entries)
        self.vocabulary = Vocabulary(metadata)
        if (tokens := len(self.vocabulary.tokens)) > (embedding := self.entries["token_embd.weight"]).rows:
            raise ValueError(f"{embedding} has {embedding.rows} rows, too few for {tokens} tokens")
        defaults = {ours: metadata.values.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
        self.generation = Config(defaults | {"eos_token_id": self.vocabulary.end_ids}, metadata.origin)

    def tensors(self) -> Tensors:
        return GgufTensors(self.entries, self._architecture, self.config)


__all__ = ["Gguf", "part_names"]
