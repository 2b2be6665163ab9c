"""The feed-forward block."""

from dataclasses import dataclass

import torch

from .. import ops
from ..checkpoints import Config
from .linear import Rows, common_feed
from .loader import Loader

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


def activation_of(config: Config, key: str = "hidden_act") -> str:
    name = config.text(key, "silu")
    if name not in _ACTIVATIONS:
        raise ValueError(f"{config.origin} asks for the activation {name!r}; known are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True)
class MLPSpec:
    hidden_size: int
    intermediate_size: int
    activation: str
    bias: bool = False
    name: str = "mlp"

    @property
    def divisible(self) -> tuple[int, str]:
        return self.intermediate_size, "channels in an MLP"

    def load(self, loader: Loader, block: str) -> "GatedMLP":
        return GatedMLP(
            loader, f"{block}.{self.name}", self.hidden_size, self.intermediate_size, self.activation, self.bias
        )


class GatedMLP:
    """down(activation(gate(x)) * up(x))"""

    def __init__(
        self, loader: Loader, prefix: str, hidden_size: int, intermediate_size: int, activation: str, bias: bool
    ) -> None:
        channels = loader.shard.of_channels(intermediate_size)
        self.gate = loader.project(f"{prefix}.gate_proj", (intermediate_size, hidden_size), bias, channels)
        self.up = loader.project(f"{prefix}.up_proj", (intermediate_size, hidden_size), bias, channels)
        self.down = loader.row_parallel(f"{prefix}.down_proj", (hidden_size, intermediate_size), channels, bias)
        self.activation, self.group = activation, common_feed([self.gate, self.up])
        self._fused = self.up.fuses_with(self.gate)

    def __call__(self, x: Rows, residual: torch.Tensor | None) -> torch.Tensor:
        if self._fused:
            intermediate_size = self.up(x, gate=self.gate.weight, gate_bias=self.gate.bias, activation=self.activation)
        else:
            intermediate_size = ops.activate(self.gate(x), self.activation, times=self.up(x))
        return self.down(intermediate_size, residual=residual)
