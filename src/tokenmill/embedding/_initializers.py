"""How a row starts. Its values depend on the seed and its key, and on nothing else."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

from ..ops._checks import number
from ._checks import INT64, integer


class Draws(NamedTuple):
    seed: int
    normal: bool
    offset: float
    spread: float


class Initializer(abc.ABC):
    @abc.abstractmethod
    def _draws(self) -> Draws:
        """Checks the fields, too."""

    def __post_init__(self) -> None:
        self._draws()


@dataclass(frozen=True)
class Uniform(Initializer):
    low: float = -0.01
    high: float = 0.01
    seed: int = 0

    def _draws(self) -> Draws:
        low = number("low", self.low)
        spread = number("high - low", number("high", self.high, low) - low)
        return Draws(integer("seed", self.seed, INT64), False, low, spread)


@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """A normal distribution, cut at two standard deviations."""

    mean: float = 0.0
    std: float = 1.0
    seed: int = 0

    def _draws(self) -> Draws:
        return Draws(integer("seed", self.seed, INT64), True, number("mean", self.mean), number("std", self.std, 0))


@dataclass(frozen=True)
class Constant(Initializer):
    value: float = 1.0

    def _draws(self) -> Draws:
        return Draws(0, False, number("value", self.value), 0.0)
