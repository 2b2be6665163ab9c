"""The routed experts of one layer, and the ways in which checkpoints store them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import ops
from ..checkpoints import Tensors
from ..formats import Stored
from .linear import ExpertLinear
from .loader import ALL, Loader, cut

_ONE_BY_ONE = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
# [experts, 2 * inner, width] with the gate first, and [experts, width, inner]
_STACKED = [("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")]


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    transposed: bool = False  # stacked tensors have their inputs before their outputs


def _readers(tensors: Tensors, prefix: str, sizes: ExpertSizes) -> dict[str, Callable[[int], Stored]]:
    """For the gate, up and down projections, by their names in one expert, what reads an expert's matrix."""
    intermediate_size = sizes.intermediate_size
    shapes = [(sizes.intermediate_size, sizes.hidden_size)] * 2 + [(sizes.hidden_size, sizes.intermediate_size)]

    def single(name: str, shape: tuple[int, int]) -> Callable[[int], Stored]:
        return lambda expert: tensors.matrix(f"{prefix}.experts.{expert}.{name}.weight", shape)

    def stacked(name: str, shape: tuple[int, int], rows: slice) -> Callable[[int], Stored]:
        if sizes.transposed:
            return lambda expert: tensors.read_in_stack(f"{prefix}.{name}", (sizes.count, *shape[::-1]), expert).T[rows]
        return lambda expert: tensors.matrix_in_stack(f"{prefix}.{name}", (sizes.count, *shape), expert)[rows, ALL]

    for both, down in _STACKED:
        if f"{prefix}.{both}" in tensors:
            halves = [
                stacked(both, (2 * intermediate_size, sizes.hidden_size), slice(at, at + intermediate_size))
                for at in (0, intermediate_size)
            ]
            return dict(zip(_ONE_BY_ONE[0], [*halves, stacked(down, shapes[2], ALL)], strict=True))
    names = next((names for names in _ONE_BY_ONE if f"{prefix}.experts.0.{names[0]}.weight" in tensors), _ONE_BY_ONE[0])
    return {name: single(name, shape) for name, shape in zip(names, shapes, strict=True)}


class ExpertStack:
    """The three projections of some experts, whole or with only some of their inner `channels`."""

    def __init__(
        self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str, held: Sequence[int], channels: slice
    ) -> None:
        def projection(name: str, read: Callable[[int], Stored], back: bool) -> ExpertLinear:
            names = [f"{prefix}.experts.{expert}.{name}" for expert in held]
            own = (
                cut(n, read(e), channels) if back else read(e)[channels, ALL] for n, e in zip(names, held, strict=True)
            )
            return loader.expert_linear(names, own, sizes.top_k / sizes.count)

        readers = _readers(loader.tensors, prefix, sizes).items()
        self.gate, self.up, self.down = (projection(*reader, index == 2) for index, reader in enumerate(readers))
        self.sizes, self._activation, self._fused = sizes, activation, self.up.fuses_with(self.gate)

    def results(self, x: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Float32 sorted rows. These are launches of `ops.fused_moe`, with room for each projection's intake."""
        if self._fused:
            intermediate_size = self.up(x, offsets, tokens, gate=self.gate.weight, activation=self._activation)
        else:
            intermediate_size = self.gate(x, offsets, tokens)
            ops.activate(
                intermediate_size,
                self._activation,
                times=self.up(x, offsets, tokens),
                offsets=offsets,
                out=intermediate_size,
            )
        return self.down(intermediate_size, offsets, dtype=torch.float32)


class Experts(ExpertStack):
    """All the experts of a layer, each cut as a dense layer is."""

    def __init__(self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str) -> None:
        super().__init__(
            loader, prefix, sizes, activation, range(sizes.count), loader.shard.of_channels(sizes.intermediate_size)
        )
        self._shard = loader.shard

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, residual: torch.Tensor | None
    ) -> torch.Tensor:
        """residual + the sum of the `chosen` [tokens, top_k] experts' outputs, times their `weights`."""
        tokens, rows, offsets = ops.sort_by_expert(chosen, self.sizes.count)
        results = self.results(x, tokens, offsets)
        return self._shard.sum(ops.combine_experts(results, weights, rows, residual=self._shard.once(residual)))
