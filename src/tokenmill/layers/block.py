"""A decoder layer: a token mixer, such as attention, and then a feed-forward layer, which takes each token alone."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, LayerCache, NoCacheSpec
from .linear import InputFormat
from .loader import Loader
from .norm import NormSpec, RMSNorm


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
    """A decoder layer. A family whose layers are none of those below writes its own."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Maps the residual stream, float32 [tokens, hidden_size], to a new tensor, and writes the layer's cache.

        The last layer is given the `rows` whose logits are wanted, and returns only those. There may be none.
        """


@dataclass(frozen=True)
class MixerBlock:
    """Computes x += mixer(norm(x)). The add is fused into a matmul."""

    mixer_norm: RMSNorm
    mixer: Mixer

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def mix(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        return self.mixer(self.mixer_norm.to_format(x, self.mixer.input_format), batch, cache, residual=x)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        """Does the part that takes each token alone, and so needs only the rows that are wanted."""
        return x

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = wanted_rows(self.mix(x, batch, cache), rows)
        return self.feed_forward(x) if len(x) else x


@dataclass(frozen=True)
class FeedForwardBlock:
    """Computes x += mlp(norm(x)), in a layer that has no mixer."""

    mlp_norm: RMSNorm
    mlp: FeedForward
    cache_spec = NoCacheSpec()

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = wanted_rows(x, rows)
        return self.mlp(self.mlp_norm.to_format(x, self.mlp.input_format), residual=x) if len(x) else x


@dataclass(frozen=True)
class PreNormBlock(MixerBlock):
    """Computes x += mixer(norm(x)), and then x += mlp(norm(x)). Each add is fused into a matmul."""

    mlp_norm: RMSNorm
    mlp: FeedForward

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.mlp(self.mlp_norm.to_format(x, self.mlp.input_format), residual=x)


@dataclass(frozen=True)
class SandwichBlock(PreNormBlock):
    """Has a norm on each side of both branches: x += norm(mixer(norm(x))), and the same for the MLP."""

    post_mixer_norm: RMSNorm
    post_mlp_norm: RMSNorm

    def mix(self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache) -> torch.Tensor:
        branch = self.mixer(self.mixer_norm.to_format(x, self.mixer.input_format), batch, cache, residual=None)
        return self.post_mixer_norm.added_to(x, branch)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.mlp(self.mlp_norm.to_format(x, self.mlp.input_format), residual=None)
        return self.post_mlp_norm.added_to(x, branch)


def load_sandwich(
    loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec, width: int, *, pre: NormSpec, post: NormSpec
) -> SandwichBlock:
    """Loads the block `name`, with norms of the kind `pre` before its branches and of the kind `post` after them."""
    return SandwichBlock(
        mixer_norm=pre.load(loader, f"{name}.input_layernorm", width),
        mlp_norm=pre.load(loader, f"{name}.pre_feedforward_layernorm", width),
        post_mixer_norm=post.load(loader, f"{name}.post_attention_layernorm", width),
        post_mlp_norm=post.load(loader, f"{name}.post_feedforward_layernorm", width),
        mixer=mixer.load(loader, name),
        mlp=mlp.load(loader, name),
    )


def wanted_rows(x: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor:
    """Returns these `rows` of `x`, or all of it for None. In the middle of a prompt, no row is wanted."""
    return x if rows is None else ops.gather(x, rows)
