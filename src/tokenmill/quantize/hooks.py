"""A partly quantised model whose projections record their inputs, as forward hooks would. It fits any family."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..checkpoints import Tensors
from ..checkpoints.file_matrix import Source
from ..formats import CodedMatrix, Stored
from ..layers import Loader
from ..layers.linear import ExpertLinear, Linear, Rows, Weight


class PartlyQuantized(Tensors):
    """A float checkpoint, some of whose matrices have been replaced."""

    def __init__(self, source: Tensors) -> None:
        self.source = source
        self.coded: dict[str, CodedMatrix] = {}
        self.shapes: dict[str, tuple[int, int]] = {}  # of the matrices that the model would take quantised
        self.reads: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def unread(self) -> list[str]:
        return self.source.unread()

    def read(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        self.reads.append(name)
        return self.source.read(name, shape)

    def read_in_stack(self, name: str, shape: Sequence[int], index: int) -> torch.Tensor:
        self.reads.append(name)
        return self.source.read_in_stack(name, shape, index)

    def matrix(self, name: str, shape: tuple[int, int]) -> Stored:
        self.shapes[name] = shape
        return self.coded.get(name) or self.read(name, shape)


class EndsLoader(Loader):
    """Loads floats, and notes the format that `quant` would have given each matrix."""

    def __init__(self, tensors: Tensors, quant: str | None) -> None:
        super().__init__(tensors, quant, lambda name: None)
        self.kinds: dict[str, str] = {}

    def _packed(self, name: str, matrix: Source, quant: str | None, streamed: float) -> Weight:
        if quant:
            self.kinds[f"{name.removesuffix('.weight')}.weight"] = quant
        return super()._packed(name, matrix, None, streamed)


class Projection(NamedTuple):
    """A projection of a block."""

    names: tuple[str, ...]  # of its matrices: those that are fused, or one for each expert
    routed: bool


class ProjectionInput(NamedTuple):
    """The input of a projection."""

    x: torch.Tensor
    offsets: torch.Tensor | None = None  # as in `ops.quantize_rows`
    tokens: torch.Tensor | None = None

    def rows_of(self, expert: int) -> torch.Tensor:
        """Returns the input rows [tokens, in_features] that are routed to one expert."""
        assert self.offsets is not None
        rows = slice(int(self.offsets[expert]), int(self.offsets[expert + 1]))
        return self.x[rows] if self.tokens is None else self.x[self.tokens[rows]]


@dataclass(frozen=True)
class _HookedLinear(Linear):
    """A linear layer that takes floats and fuses with nothing, so that its hook sees each input as it is."""

    hook: Callable[[ProjectionInput], None] = field(kw_only=True)

    @property
    def input_format(self) -> None:
        return None

    def fuses_with(self, gate: Linear) -> bool:
        return False

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        assert isinstance(x, torch.Tensor)
        self.hook(ProjectionInput(x))
        return super().__call__(x, **options)


@dataclass(frozen=True)
class _HookedExperts(ExpertLinear):
    hook: Callable[[ProjectionInput], None] = field(kw_only=True)

    def fuses_with(self, gate: ExpertLinear) -> bool:
        return False

    def __call__(
        self, x: Rows, offsets: torch.Tensor, tokens: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        assert isinstance(x, torch.Tensor)
        self.hook(ProjectionInput(x=x, offsets=offsets, tokens=tokens))
        return super().__call__(x, offsets, tokens, **options)


class HookingLoader(Loader):
    """A loader whose projections add their inputs to `inputs`, and raise `Reached` at the projection `stop`."""

    class Reached(Exception):
        pass

    def __init__(self, tensors: PartlyQuantized) -> None:
        super().__init__(tensors, None, lambda name: None)
        self._partly_quantized = tensors
        self.inputs: dict[Projection, ProjectionInput] = {}
        self.stop: Projection | None = None
        self.experts: dict[Projection, ExpertLinear] = {}
        self.sources: dict[Projection, set[str]] = {}  # the stored tensors that a projection's matrices come from

    def _hook(self, projection: Projection) -> Callable[[ProjectionInput], None]:
        def hook(captured: ProjectionInput) -> None:
            self.inputs[projection] = captured
            if projection == self.stop:
                raise self.Reached

        return hook

    def linear(self, names: Sequence[str], matrix: Source, quant: str | None, bias: torch.Tensor | None) -> Linear:
        projection = Projection(tuple(f"{name}.weight" for name in dict.fromkeys(names)), routed=False)
        plain = super().linear(names, matrix, quant, bias)
        self.sources[projection] = set(projection.names)
        return _HookedLinear(
            weight=plain.weight, bias=plain.bias, transform=plain.transform, hook=self._hook(projection)
        )

    def expert_linear(self, names: Sequence[str], matrices: Iterable[Source], streamed: float) -> ExpertLinear:
        projection = Projection(tuple(f"{name}.weight" for name in names), routed=True)
        tensors = self._partly_quantized
        if projection.names[0] in tensors.coded:
            matrices = [tensors.coded[name] for name in projection.names]
        earlier = len(tensors.reads)
        self.experts[projection] = plain = super().expert_linear(names, matrices, streamed)
        self.sources[projection] = set(tensors.reads[earlier:])
        return _HookedExperts(weight=plain.weight, transform=plain.transform, hook=self._hook(projection))
