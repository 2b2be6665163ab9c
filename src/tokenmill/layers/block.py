"""One layer of a decoder: something that mixes tokens, and then something that works on each alone."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, LayerCache
from .linear import Feed, as_type
from .loader import Loader
from .norm import RMSNorm


class Mixer(Protocol):
    @property
    def group(self) -> Feed:
        """How its input may come quantised or narrowed already. None if it must be float32."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Any, batch: ForwardBatch, cache: Any, residual: torch.Tensor | None) -> torch.Tensor: ...


class FeedForward(Protocol):
    @property
    def group(self) -> Feed: ...

    def __call__(self, x: Any, residual: torch.Tensor | None) -> torch.Tensor: ...


class MixerSpec(Protocol):
    @property
    def divisible(self) -> tuple[int, str]:
        """How many of what can be divided among ranks."""

    def load(self, loader: Loader, block: str) -> Mixer: ...


class FeedForwardSpec(Protocol):
    @property
    def divisible(self) -> tuple[int, str]: ...

    def load(self, loader: Loader, block: str) -> FeedForward: ...


def added(x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    """Float32. If `x` is that, it is added to in place."""
    x = as_type(x, torch.float32)
    return x if residual is None else ops.acc(x, residual, x.stride()[:1], in_place=True)


@dataclass(frozen=True)
class Block:
    mixer_norm: RMSNorm
    mixer: Mixer
    mlp_norm: RMSNorm
    mlp: FeedForward
    after_mixer: RMSNorm | None = None  # these two normalise what is added to the residual stream
    after_mlp: RMSNorm | None = None

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Float32 [tokens, width], or only its `rows`."""
        inner = self.mixer(self.mixer_norm.feed(x, self.mixer.group), batch, cache, None if self.after_mixer else x)
        x = added(self.after_mixer(inner), x) if self.after_mixer else inner
        if rows is not None:
            x = ops.embedding(rows, x)
            if not len(rows):  # the middle of a prompt
                return x
        inner = self.mlp(self.mlp_norm.feed(x, self.mlp.group), None if self.after_mlp else x)
        return added(self.after_mlp(inner), x) if self.after_mlp else inner
