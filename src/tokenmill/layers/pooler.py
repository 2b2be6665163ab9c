"""The pooler, which makes one embedding or one score of a sequence's hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .. import ops
from ..checkpoints import Tensors
from ..checkpoints.pooling import Dense, PoolingSpec
from ..checkpoints.safetensors import SafeTensors

_LEAST_NORM = 1e-12


def _weighted_mean(rows: np.ndarray, first: int) -> np.ndarray:
    return np.average(rows, 0, weights=np.arange(first + 1, first + 1 + len(rows)))


# Each takes [tokens, hidden_size] and the first one's position. NumPy's sums do not depend on the number of threads.
_MODES: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "cls": lambda rows, first: rows[0],
    "lasttoken": lambda rows, first: rows[-1],
    "max": lambda rows, first: rows.max(0),
    "mean": lambda rows, first: rows.mean(0, np.float64),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(0, np.float64) / np.sqrt(len(rows)),
    "weightedmean": _weighted_mean,
}


def normalized(vector: np.ndarray) -> np.ndarray:
    """Returns a float32 vector at length 1."""
    return vector / np.float32(max(np.sqrt(np.square(vector).sum(dtype=np.float64)), _LEAST_NORM))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class HeadLayer:
    """A linear layer on the pooled vector. It is small, so it stays in floats, and on the CPU."""

    weight: ops.PackedWeight
    bias: torch.Tensor | None
    activation: str | None

    @classmethod
    def read(
        cls, tensors: Tensors, name: str, shape: tuple[int, int], bias: bool, activation: str | None
    ) -> "HeadLayer":
        weight = ops.pack_weight(tensors.read(f"{name}.weight", shape))
        return cls(weight, tensors.read(f"{name}.bias", shape[:1]).float() if bias else None, activation)

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return ops.linear(torch.from_numpy(vector), self.weight, self.bias, activation=self.activation).numpy()


def _dense_layer(dense: Dense) -> HeadLayer:
    file = dense.folder / "model.safetensors"
    return HeadLayer.read(SafeTensors([file], str(file)), "linear", dense.shape, dense.bias, dense.activation)


class Pooler:
    def __init__(self, spec: PoolingSpec, hidden_size: int, classifier: Sequence[HeadLayer]) -> None:
        """`classifier` holds the model's own layers that make a score, if it is a reranker."""
        self.spec = spec
        self.size = 1 if classifier else hidden_size * len(spec.modes)
        for dense in filter(None, spec.steps):
            if dense.shape[1] != self.size:
                raise ValueError(f"{dense.folder} takes {dense.shape[1]} features, but is given {self.size}")
            self.size = dense.shape[0]
        self._steps: list[Callable[[np.ndarray], np.ndarray]] = [*classifier]
        self._steps += [_dense_layer(dense) if dense else normalized for dense in spec.steps]

    def positions(self, length: int, prompt_tokens: int) -> range:
        """Returns the positions whose hidden states it needs, in a sequence that starts with a prompt."""
        first = 0 if self.spec.include_prompt else min(prompt_tokens, length - 1)
        if self.spec.modes == ("cls",):
            return range(first, first + 1)
        return range(length - 1 if self.spec.modes == ("lasttoken",) else first, length)

    def __call__(self, rows: np.ndarray, first: int) -> np.ndarray:
        """Returns float32 [size] for the hidden states [tokens, hidden_size] at `positions`, which start at `first`."""
        vector = np.concatenate([_MODES[mode](rows, first) for mode in self.spec.modes], dtype=np.float32)
        for step in self._steps:
            vector = step(vector)
        return vector
