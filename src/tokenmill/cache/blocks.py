"""Copies all that a page, or a slot of recurrent state, holds in all layers to one run of bytes, and back."""

from collections.abc import Iterable, Sequence

import torch

from ..formats import Cache
from .spec import KVPages, LayerCache, StateSlots


def _tensors_of(cache: Cache) -> list[torch.Tensor]:
    if isinstance(cache, torch.Tensor):
        return [cache]
    return [cache.codes] if cache.static else [cache.codes, cache.scales]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view whose blocks keep their order in memory, so that copying one needs no transposition."""
    inner = sorted(range(1, tensor.ndim), key=lambda dim: (-tensor.stride()[dim], tensor.shape[dim] > 1))
    return tensor.permute(0, *inner).view(torch.uint8)


class Blocks:
    """The tensors of one group of layers, whose first dimension counts its pages or slots."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [_as_bytes(tensor) for tensor in tensors if tensor.numel()]
        sizes = [tensor[0].numel() for tensor in self._tensors]
        staging = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self._parts = [part.view(one.shape[1:]) for part, one in zip(staging.split(sizes), self._tensors, strict=True)]
        self.staged = staging.numpy().data  # one block

    def stage(self, index: int) -> memoryview:
        """Copies a block to `staged`, and returns that."""
        for part, tensor in zip(self._parts, self._tensors, strict=True):
            part.copy_(tensor[index])
        return self.staged

    def unstage(self, index: int) -> None:
        """Overwrites a block with `staged`."""
        for part, tensor in zip(self._parts, self._tensors, strict=True):
            tensor[index].copy_(part)


def blocks_of(caches: Sequence[LayerCache], groups: int) -> list[Blocks]:
    """Returns the blocks of each of so many paged `groups`, and then those of the recurrent state."""
    distinct = list({id(cache): cache for cache in caches}.values())  # some layers share another's
    paged = [cache for cache in distinct if isinstance(cache, KVPages)]
    states = [cache for cache in distinct if isinstance(cache, StateSlots)]
    return [
        *(
            Blocks(tensor for k, v, own, _ in paged if own == group for tensor in _tensors_of(k) + _tensors_of(v))
            for group in range(groups)
        ),
        Blocks(part for state in states for part in (state.conv_state, state.ssm_state)),
    ]
