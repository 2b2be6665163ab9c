"""The routed experts of one layer, and the ways in which checkpoints store them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from .. import ops
from ..checkpoints import Tensors
from ..formats import Stored
from .loader import ALL, Loader

_ONE_BY_ONE = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
# [experts, 2 * inner, width] with the gate first, and [experts, width, inner]
_STACKED = [("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")]


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    top_k: int
    width: int
    inner: int
    transposed: bool = False  # stacked tensors have their inputs before their outputs


def readers(tensors: Tensors, prefix: str, sizes: ExpertSizes) -> list[Callable[[int], Stored]]:
    """For the gate, up and down projections, what reads one expert's matrix."""
    inner, shapes = sizes.inner, [(sizes.inner, sizes.width)] * 2 + [(sizes.width, sizes.inner)]

    def single(name: str, shape: tuple[int, int]) -> Callable[[int], Stored]:
        return lambda expert: tensors.matrix(f"{prefix}.experts.{expert}.{name}.weight", shape)

    def stacked(name: str, shape: tuple[int, int], rows: slice) -> Callable[[int], Stored]:
        if sizes.transposed:
            return lambda expert: tensors.read(f"{prefix}.{name}", (sizes.count, *shape[::-1]))[expert].T[rows]
        return lambda expert: tensors.read(f"{prefix}.{name}", (sizes.count, *shape))[expert, rows]

    for both, down in _STACKED:
        if f"{prefix}.{both}" in tensors:
            halves = [stacked(both, (2 * inner, sizes.width), slice(at, at + inner)) for at in (0, inner)]
            return [*halves, stacked(down, shapes[2], ALL)]
    names = next((names for names in _ONE_BY_ONE if f"{prefix}.experts.0.{names[0]}.weight" in tensors), _ONE_BY_ONE[0])
    return list(map(single, names, shapes))


class Experts:
    def __init__(self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str) -> None:
        own = range(sizes.count)[loader.shard.of(sizes.count)]
        self.sizes, self._first, self._activation = sizes, own.start, activation

        def each(read: Callable[[int], Stored]) -> Iterator[Stored]:
            return map(read, own)

        self.gate, self.up, self.down = (
            loader.pack_experts(f"{prefix}.experts", each(read), len(own), sizes.top_k / sizes.count)
            for read in readers(loader.tensors, prefix, sizes)
        )

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, residual: torch.Tensor | None
    ) -> torch.Tensor:
        """residual + the sum of the `chosen` [tokens, top_k] experts' outputs, times their `weights`."""
        return ops.fused_moe(
            x,
            weights,
            chosen,
            self.up,
            self.down,
            gate=self.gate,
            activation=self._activation,
            residual=residual,
            first_expert=self._first,
            total_experts=self.sizes.count,
        )
