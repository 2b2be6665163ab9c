"""A table's own optimisers. They are lazy: a step changes only the rows that were looked up.

Below, w is a row and g its gradient.
"""

import abc
from dataclasses import dataclass
from typing import ClassVar

from ..kernels.cpu.tables.update import Rule
from ..ops.internal import number
from ._checks import decay_rate
from ._store import SlotLayout


@dataclass(frozen=True)
class Optimizer(abc.ABC):
    lr: float = 0.001
    _slots: ClassVar[int] = 2  # values of state for each value of a row
    _state: ClassVar[str]  # names what the slots hold, in checkpoints

    @abc.abstractmethod
    def _rule(self, step: int) -> Rule:
        """Checks the fields, and returns the kernel's update rule for the table's `step`, counted from 1."""

    @property
    def _layout(self) -> SlotLayout:
        return SlotLayout(state=self._state, slots=self._slots, first_slot=getattr(self, "initial_accumulator", 0.0))

    def __post_init__(self) -> None:
        number("lr", self.lr, 0)
        number("initial_accumulator", self._layout.first_slot, 0)
        self._rule(1)


@dataclass(frozen=True)
class SGD(Optimizer):
    """w -= lr * g"""

    _slots = 0
    _state = "none"

    def _rule(self, step: int) -> Rule:
        return Rule(name="sgd", rate=float(self.lr))


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """a += g^2; w -= lr * g / sqrt(a)"""

    initial_accumulator: float = 0.1
    _slots = 1
    _state = "adagrad"

    def _rule(self, step: int) -> Rule:
        return Rule(name="adagrad", rate=float(self.lr))


@dataclass(frozen=True)
class Adam(Optimizer):
    """Lazy Adam, as in `torch.optim.SparseAdam`. The bias correction follows the table's steps, not the row's."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    _state = "adam"

    def _rule(self, step: int) -> Rule:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be two numbers, not {self.betas!r}")
        first, second = (decay_rate("betas", beta) for beta in self.betas)
        rate = self.lr * (1 - second**step) ** 0.5 / (1 - first**step)
        return Rule(
            name="adam",
            rate=float(rate),
            first_keep=first,
            first_new=1 - first,
            second_keep=second,
            second_new=1 - second,
            eps=number("eps", self.eps, 0, strictly=True),
        )


@dataclass(frozen=True)
class AdamW(Adam):
    """w *= 1 - lr * weight_decay, and then `Adam`."""

    weight_decay: float = 0.01

    def _rule(self, step: int) -> Rule:
        return super()._rule(step)._replace(shrink=float(1 - self.lr * number("weight_decay", self.weight_decay, 0)))


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """s = rho * s + (1 - rho) * g^2; u = momentum * u + lr * g / sqrt(s + eps); w -= u"""

    rho: float = 0.9
    momentum: float = 0.1
    eps: float = 1e-8
    initial_accumulator: float = 0.1
    _state = "rmsprop"

    def _rule(self, step: int) -> Rule:
        rho = decay_rate("rho", self.rho)
        momentum = decay_rate("momentum", self.momentum)
        eps = number("eps", self.eps, 0, strictly=True)
        return Rule(
            name="rmsprop", rate=float(self.lr), first_keep=rho, first_new=1 - rho, second_keep=momentum, eps=eps
        )


@dataclass(frozen=True)
class FTRL(Optimizer):
    """With p = lr_power and a' = a + g^2: z += g - (a'^-p - a^-p) * w / lr, and then

    w = (sign(z) * l1 - z) / (a'^-p / lr + 2 * l2) where |z| > l1, and 0 elsewhere.
    """

    lr_power: float = -0.5
    l1: float = 0.0
    l2: float = 0.0
    initial_accumulator: float = 0.1
    _state = "ftrl"

    def _rule(self, step: int) -> Rule:
        if (power := -number("lr_power", self.lr_power)) < 0:
            raise ValueError(f"lr_power must not be above 0, but is {self.lr_power}")
        number("initial_accumulator", self.initial_accumulator, 0, strictly=True)
        rate = number("lr", self.lr, 0, strictly=True)
        l1 = number("l1", self.l1, 0)
        l2 = number("l2", self.l2, 0)
        return Rule(name="ftrl", rate=rate, power=power, by_root=power == 0.5, l1=l1, twice_l2=2 * l2)
