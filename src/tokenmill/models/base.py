"""What the engine needs of a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from ..cache import FullKV, KVPages
from ..checkpoints import Config
from ..formats import BatchPlan
from ..layers import Loader


class Model(Protocol):
    vocabulary: int
    context: int

    def load(self, loader: Loader) -> None: ...

    def states(self) -> list[FullKV]:
        """What each layer remembers."""

    def prepare(self, length: int) -> None:
        """Host work before a step whose longest sequence has `length` tokens. It is never recorded."""

    def hidden(self, plan: BatchPlan, caches: Sequence[KVPages]) -> torch.Tensor:
        """Runs the plan's tokens and writes their state. Returns [len(plan.output_rows), width]. Calls only `ops`."""

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Float32 [rows, vocabulary] for rows of `hidden`."""


Family = Callable[[Config], Model]
