"""How a row starts. Its values depend on the seed and its key, and on nothing else."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

from ..ops.internal import number
from ._checks import INT64, integer


class Distribution(NamedTuple):
    """The distribution of a new row's values: offset + spread * (a uniform or truncated normal draw)."""

    seed: int
    normal: bool
    offset: float
    spread: float


class Initializer(abc.ABC):
    @abc.abstractmethod
    def _distribution(self) -> Distribution:
        """Checks the fields, and returns the distribution as the kernel takes it."""

    def __post_init__(self) -> None:
        self._distribution()


@dataclass(frozen=True)
class Uniform(Initializer):
    low: float = -0.01
    high: float = 0.01
    seed: int = 0

    def _distribution(self) -> Distribution:
        low = number("low", self.low)
        spread = number("high - low", number("high", self.high, low) - low)
        return Distribution(seed=integer("seed", self.seed, INT64), normal=False, offset=low, spread=spread)


@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """A normal distribution, cut at two standard deviations."""

    mean: float = 0.0
    std: float = 1.0
    seed: int = 0

    def _distribution(self) -> Distribution:
        return Distribution(
            seed=integer("seed", self.seed, INT64),
            normal=True,
            offset=number("mean", self.mean),
            spread=number("std", self.std, 0),
        )


@dataclass(frozen=True)
class Constant(Initializer):
    value: float = 1.0

    def _distribution(self) -> Distribution:
        return Distribution(seed=0, normal=False, offset=number("value", self.value), spread=0.0)
