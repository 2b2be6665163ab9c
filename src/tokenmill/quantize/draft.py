"""A model that is partly quantised, and whose projections show their inputs. It knows nothing of any family."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..checkpoints import Tensors
from ..formats import CodedMatrix, Stored
from ..layers import Loader
from ..layers.linear import ExpertLinear, Linear, Rows


class Draft(Tensors):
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


class Site(NamedTuple):
    """A projection of a block."""

    names: tuple[str, ...]  # of its matrices: those that are fused, or one for each expert
    routed: bool


class Arrival(NamedTuple):
    """The input of a projection."""

    x: torch.Tensor
    offsets: torch.Tensor | None = None  # as in `ops.quantize_rows`
    tokens: torch.Tensor | None = None

    def rows_of(self, expert: int) -> torch.Tensor:
        assert self.offsets is not None
        rows = slice(int(self.offsets[expert]), int(self.offsets[expert + 1]))
        return self.x[rows] if self.tokens is None else self.x[self.tokens[rows]]


@dataclass(frozen=True)
class _TappedLinear(Linear):
    """It takes floats, and fuses with nothing, so that each input passes here as it is."""

    tap: Callable[[Arrival], None] = field(kw_only=True)

    @property
    def group(self) -> None:
        return None

    def fuses_with(self, gate: Linear) -> bool:
        return False

    def __call__(self, x: Rows, **options: Any) -> torch.Tensor:
        assert isinstance(x, torch.Tensor)
        self.tap(Arrival(x))
        return super().__call__(x, **options)


@dataclass(frozen=True)
class _TappedExperts(ExpertLinear):
    tap: Callable[[Arrival], None] = field(kw_only=True)

    def fuses_with(self, gate: ExpertLinear) -> bool:
        return False

    def __call__(
        self, x: torch.Tensor, offsets: torch.Tensor, tokens: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        self.tap(Arrival(x, offsets, tokens))
        return super().__call__(x, offsets, tokens, **options)


class TappingLoader(Loader):
    """The projections that it makes add their inputs to `arrivals`, and raise `Reached` at the site `stop`."""

    class Reached(Exception):
        pass

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft, None, lambda name: None)
        self.draft = draft
        self.arrivals: dict[Site, Arrival] = {}
        self.stop: Site | None = None
        self.experts: dict[Site, ExpertLinear] = {}
        self.sources: dict[Site, set[str]] = {}  # the stored tensors that a site's matrices come from

    def _tap(self, site: Site) -> Callable[[Arrival], None]:
        def tap(arrival: Arrival) -> None:
            self.arrivals[site] = arrival
            if site == self.stop:
                raise self.Reached

        return tap

    def linear(self, names: Sequence[str], matrix: Stored, quant: str | None, bias: torch.Tensor | None) -> Linear:
        site = Site(tuple(f"{name}.weight" for name in dict.fromkeys(names)), routed=False)
        plain = super().linear(names, matrix, quant, bias)
        self.sources[site] = set(site.names)
        return _TappedLinear(plain.weight, plain.bias, plain.intake, tap=self._tap(site))

    def expert_linear(self, names: Sequence[str], matrices: Iterable[Stored], streamed: float) -> ExpertLinear:
        site = Site(tuple(f"{name}.weight" for name in names), routed=True)
        draft = self.draft
        if site.names[0] in draft.coded:
            matrices = [draft.coded[name] for name in site.names]
        earlier = len(draft.reads)
        self.experts[site] = plain = super().expert_linear(names, matrices, streamed)
        self.sources[site] = set(draft.reads[earlier:])
        return _TappedExperts(plain.weight, plain.intake, tap=self._tap(site))
