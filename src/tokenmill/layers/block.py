"""A decoder layer: a token mixer, such as attention, and then a feed-forward layer, which takes each token alone."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, LayerCache
from .linear import InputFormat
from .loader import Loader
from .norm import RMSNorm


class Mixer(Protocol):
    """Attention, or a recurrent layer in its place. A call adds `residual` to its result, if there is one."""

    @property
    def input_format(self) -> InputFormat:
        """The form in which it can take its input from a norm."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Any, batch: ForwardBatch, cache: Any, residual: torch.Tensor | None) -> torch.Tensor: ...


class FeedForward(Protocol):
    """An MLP or a mixture of experts. A call adds `residual` to its result, if there is one."""

    @property
    def input_format(self) -> InputFormat: ...

    def __call__(self, x: Any, residual: torch.Tensor | None) -> torch.Tensor: ...


class MixerSpec(Protocol):
    @property
    def divisible(self) -> tuple[int, str]:
        """The number of units that tensor parallelism divides among ranks, and their name for an error message."""

    def load(self, loader: Loader, block: str) -> Mixer: ...


class FeedForwardSpec(Protocol):
    @property
    def divisible(self) -> tuple[int, str]: ...

    def load(self, loader: Loader, block: str) -> FeedForward: ...


class Block(Protocol):
    """A decoder layer. A family whose layers are no `PreNormBlock` writes its own, as Gemma 3 does."""

    @property
    def mixer(self) -> Mixer: ...

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Maps the residual stream, float32 [tokens, hidden_size], to a new tensor, and writes the layer's cache.

        The last layer is given the `rows` whose logits are wanted, and returns only those. There may be none.
        """


@dataclass(frozen=True)
class PreNormBlock:
    """Computes x += mixer(norm(x)), and then x += mlp(norm(x)). Each add is fused into a matmul."""

    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: FeedForward

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = self.mixer(self.mixer_norm.to_format(x, self.mixer.input_format), batch, cache, residual=x)
        if rows is not None:
            x = ops.gather(x, rows)
            if not len(rows):  # the middle of a prompt
                return x
        return self.mlp(self.mlp_norm.to_format(x, self.mlp.input_format), residual=x)
