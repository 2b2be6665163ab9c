"""The routed experts of one layer, and the ways in which checkpoints store them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import ops
from ..checkpoints.file_matrix import Source
from .linear import ExpertLinear, Rows
from .loader import ALL, Loader, cut

_ONE_BY_ONE = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]
# [experts, 2 * intermediate_size, hidden_size] with gate and up, and [experts, hidden_size, intermediate_size]
_STACKED = [
    ("experts.gate_up_proj_blocks", "experts.down_proj_blocks"),
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
]
_STACKED_UNGATED = [("experts.up_proj", "experts.down_proj")]


@dataclass(frozen=True, kw_only=True)
class ExpertSizes:
    count: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    gated: bool = True
    bias: bool = False  # in each projection of gated experts
    transposed: bool = False  # stacked tensors have their inputs before their outputs
    interleaved: bool = False  # the outputs of gate and up alternate in a stack; otherwise the gate's come first
    first: int = 0  # the stored index of the first. A later set is for images, so a token of text reads none of it

    @property
    def first_outputs(self) -> int:
        """The outputs of gate and up together."""
        return self.intermediate_size * (1 + self.gated)

    @property
    def first_rows(self) -> list[slice]:
        """Where the gate, if there is one, and up lie among those outputs."""
        if self.interleaved:
            return [slice(0, None, 2), slice(1, None, 2)]
        return [slice(at, at + self.intermediate_size) for at in range(0, self.first_outputs, self.intermediate_size)]


def _readers(loader: Loader, prefix: str, sizes: ExpertSizes) -> dict[str, Callable[[int], Source]]:
    """Returns a function that reads one expert's matrix, for any gate, for up and for down, by its name."""
    tensors = loader.tensors
    up_shape = (sizes.intermediate_size, sizes.hidden_size)
    shapes = [up_shape] * (1 + sizes.gated) + [up_shape[::-1]]
    spellings = [names[-len(shapes) :] for names in _ONE_BY_ONE]

    def single(name: str, shape: tuple[int, int]) -> Callable[[int], Source]:
        return lambda expert: loader.matrix(f"{prefix}.experts.{sizes.first + expert}.{name}.weight", shape)

    def stacked(name: str, shape: tuple[int, int], rows: slice) -> Callable[[int], Source]:
        stack = f"{prefix}.{name}"
        if sizes.transposed and not name.endswith("_blocks"):  # MXFP4's blocks always run along the inputs
            return lambda expert: tensors.transposed_in_stack(stack, (sizes.count, *shape[::-1]), expert)[rows, ALL]
        return lambda expert: loader.matrix_in_stack(stack, (sizes.count, *shape), expert, rows)

    for first, down in _STACKED if sizes.gated else _STACKED_UNGATED:
        if f"{prefix}.{first}" in tensors:
            parts = [stacked(first, (sizes.first_outputs, sizes.hidden_size), rows) for rows in sizes.first_rows]
            return dict(zip(spellings[0], [*parts, stacked(down, shapes[-1], ALL)], strict=True))
    names = next((names for names in spellings if f"{prefix}.experts.0.{names[0]}.weight" in tensors), spellings[0])
    return {name: single(name, shape) for name, shape in zip(names, shapes, strict=True)}


def _biases(loader: Loader, prefix: str, sizes: ExpertSizes) -> list[torch.Tensor]:
    """Reads the biases of gate, up and down, each as float32 [experts, outputs]."""
    experts = f"{prefix}.experts"
    if f"{experts}.0.down_proj.bias" in loader.tensors:
        widths = sizes.intermediate_size, sizes.intermediate_size, sizes.hidden_size
        return [
            torch.stack([loader.vector(f"{experts}.{expert}.{name}.bias", width) for expert in range(sizes.count)])
            for name, width in zip(_ONE_BY_ONE[0], widths, strict=True)
        ]
    first = loader.floats(f"{experts}.gate_up_proj_bias", (sizes.count, sizes.first_outputs))
    down = loader.floats(f"{experts}.down_proj_bias", (sizes.count, sizes.hidden_size))
    return [*(first[:, rows] for rows in sizes.first_rows), down]


class ExpertStack:
    """The projections of some experts, whole or with only some of their intermediate `channels`."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        sizes: ExpertSizes,
        activation: str,
        local_experts: Sequence[int],
        channels: slice,
    ) -> None:
        def projection(name: str, read: Callable[[int], Source], row_parallel: bool) -> ExpertLinear:
            names = [f"{prefix}.experts.{sizes.first + expert}.{name}" for expert in local_experts]
            own = (
                cut(n, read(e), channels) if row_parallel else read(e)[channels, ALL]
                for n, e in zip(names, local_experts, strict=True)
            )
            return loader.expert_linear(names, own, 0 if sizes.first else sizes.top_k / sizes.count)

        *gate, up, down = _readers(loader, prefix, sizes).items()
        self.gate = projection(*gate[0], row_parallel=False) if gate else None
        self.up = projection(*up, row_parallel=False)
        self.down = projection(*down, row_parallel=True)
        self.gate_bias = self.up_bias = self.down_bias = None
        if sizes.bias:
            *first, self.down_bias = (bias[list(local_experts)] for bias in _biases(loader, prefix, sizes))
            self.gate_bias, self.up_bias = (bias[:, channels].contiguous() for bias in first)
        self.sizes = sizes
        self._activation = activation
        self._fused = self.gate is not None and self.up.fuses_with(self.gate)

    def parts(self) -> list[torch.Tensor]:
        """Returns all that belongs to the experts, as tensors whose first dimension is the expert."""
        weights = [part for projection in (self.gate, self.up, self.down) if projection for part in projection.parts()]
        return weights + [bias for bias in (self.gate_bias, self.up_bias, self.down_bias) if bias is not None]

    def results(self, x: Rows, tokens: torch.Tensor | None, offsets: torch.Tensor) -> torch.Tensor:
        """Returns the experts' outputs as float32 sorted rows, for `tokens` and `offsets` from `ops.sort_by_expert`.

        These are the launches of `ops.fused_moe`, with an input transform before each projection.
        """
        up = functools.partial(self.up, x, offsets, tokens, bias=self.up_bias)
        if self.gate is None:
            hidden = up(activation=self._activation)
        elif self._fused:
            hidden = up(gate=self.gate.weight, gate_bias=self.gate_bias, activation=self._activation)
        else:
            hidden = self.gate(x, offsets, tokens, bias=self.gate_bias)
            ops.activate(hidden, self._activation, times=up(), offsets=offsets, out=hidden)
        return self.down(hidden, offsets, bias=self.down_bias, dtype=torch.float32)


class TensorParallelExperts(ExpertStack):
    """All the experts of a layer, each divided among the ranks as a dense MLP is."""

    def __init__(self, loader: Loader, prefix: str, sizes: ExpertSizes, activation: str) -> None:
        super().__init__(
            loader, prefix, sizes, activation, range(sizes.count), loader.shard.of_channels(sizes.intermediate_size)
        )
        self._shard = loader.shard
        self.down_bias = loader.shard.once(self.down_bias)

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor, residual: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns `residual` plus the sum of the `chosen` [tokens, top_k] experts' outputs, times their `weights`."""
        tokens, rows, offsets = ops.sort_by_expert(chosen, self.sizes.count)
        results = self.results(x, tokens, offsets)
        return self._shard.sum(ops.combine_experts(results, weights, rows, residual=self._shard.once(residual)))
