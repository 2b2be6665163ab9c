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
# [experts, 2 * intermediate_size, hidden_size] with the gate first, and [experts, hidden_size, intermediate_size]
_STACKED = [("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")]


@dataclass(frozen=True, kw_only=True)
class ExpertSizes:
    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    transposed: bool = False  # stacked tensors have their inputs before their outputs


def _readers(tensors: Tensors, prefix: str, sizes: ExpertSizes) -> dict[str, Callable[[int], Stored]]:
    """Returns a function that reads one expert's matrix, for each of gate, up and down by its name in an expert."""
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
    """The three projections of some experts, whole or with only some of their intermediate `channels`."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        sizes: ExpertSizes,
        activation: str,
        local_experts: Sequence[int],
        channels: slice,
    ) -> None:
        def projection(name: str, read: Callable[[int], Stored], row_parallel: bool) -> ExpertLinear:
            names = [f"{prefix}.experts.{expert}.{name}" for expert in local_experts]
            own = (
                cut(n, read(e), channels) if row_parallel else read(e)[channels, ALL]
                for n, e in zip(names, local_experts, strict=True)
            )
            return loader.expert_linear(names, own, sizes.top_k / sizes.count)

        gate, up, down = _readers(loader.tensors, prefix, sizes).items()
        self.gate = projection(*gate, row_parallel=False)
        self.up = projection(*up, row_parallel=False)
        self.down = projection(*down, row_parallel=True)
        self.sizes = sizes
        self._activation = activation
        self._fused = self.up.fuses_with(self.gate)

    def results(self, x: torch.Tensor, tokens: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Returns the experts' outputs as float32 sorted rows, for `tokens` and `offsets` from `ops.sort_by_expert`.

        These are the launches of `ops.fused_moe`, with an input transform before each projection.
        """
        if self._fused:
            gated = self.up(x, offsets, tokens, gate=self.gate.weight, activation=self._activation)
        else:
            gated = self.gate(x, offsets, tokens)
            ops.activate(gated, self._activation, times=self.up(x, offsets, tokens), offsets=offsets, out=gated)
        return self.down(gated, offsets, dtype=torch.float32)


class TensorParallelExperts(ExpertStack):
    """All the experts of a layer, each divided among the ranks as a dense MLP is."""

    def __init__(self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str) -> None:
        super().__init__(
            loader, prefix, sizes, activation, range(sizes.count), loader.shard.of_channels(sizes.intermediate_size)
        )
        self._shard = loader.shard

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, residual: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns `residual` plus the sum of the `chosen` [tokens, top_k] experts' outputs, times their `weights`."""
        tokens, rows, offsets = ops.sort_by_expert(chosen, self.sizes.count)
        results = self.results(x, tokens, offsets)
        return self._shard.sum(ops.combine_experts(results, weights, rows, residual=self._shard.once(residual)))
