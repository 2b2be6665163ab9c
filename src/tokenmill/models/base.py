"""What the engine needs of a model."""

from collections.abc import Sequence
from typing import Protocol

import torch

from ..cache import CacheSpec, ForwardBatch, LayerCache
from ..checkpoints import TensorInfo
from ..layers import Loader


class Model(Protocol):
    vocab_size: int
    context: int  # by default
    max_context: int  # that a user may ask for
    recordable: bool  # `hidden` and `logits` call only `ops`, so a step can be replayed

    def held(self, stored: Sequence[TensorInfo]) -> list[TensorInfo]:
        """Returns the weights that `load` would keep of a safetensors checkpoint with these tensors."""

    def load(self, loader: Loader) -> None: ...

    def set_context(self, length: int) -> None:
        """Sizes the tables by position, after `load` and before any step."""

    def owns(self, tensor: str) -> bool:
        """Whether a tensor of this name lies within the language model, so that `load` must have read it."""

    def ignores(self, tensor: str) -> bool:
        """Whether a tensor that `load` did not read is known to belong to something else, such as a vision tower."""

    def cache_specs(self) -> list[CacheSpec]:
        """Returns what each layer keeps in the cache."""

    def prepare(self, length: int) -> None:
        """Does the host's work before a step whose longest sequence has `length` tokens. It is never recorded."""

    def hidden(self, batch: ForwardBatch, caches: Sequence[LayerCache]) -> torch.Tensor:
        """Runs the batch's tokens and writes the caches. Returns [len(batch.output_rows), hidden_size]."""

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Writes the logits of the rows of `hidden` to `out`, float32 [rows, vocab_size], and returns it."""
