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
    width: int
    inner: int
    activation: str
    bias: bool = False
    name: str = "mlp"

    @property
    def divisible(self) -> tuple[int, str]:
        return self.inner, "channels in an MLP"

    def load(self, loader: Loader, block: str) -> "GatedMLP":
        return GatedMLP(loader, f"{block}.{self.name}", self.width, self.inner, self.activation, self.bias)


class GatedMLP:
    """down(activation(gate(x)) * up(x))"""

    def __init__(self, loader: Loader, prefix: str, width: int, inner: int, activation: str, bias: bool) -> None:
        channels = loader.shard.of_channels(inner)
        self.gate = loader.project(f"{prefix}.gate_proj", (inner, width), bias, channels)
        self.up = loader.project(f"{prefix}.up_proj", (inner, width), bias, channels)
        self.down = loader.project_back(f"{prefix}.down_proj", (width, inner), channels, bias)
        self.activation, self.group = activation, common_feed([self.gate, self.up])
        self._fused = self.up.fuses_with(self.gate)

    def __call__(self, x: Rows, residual: torch.Tensor | None) -> torch.Tensor:
        if self._fused:
            inner = self.up(x, gate=self.gate.weight, gate_bias=self.gate.bias, activation=self.activation)
        else:
            inner = ops.activate(self.gate(x), self.activation, times=self.up(x))
        return self.down(inner, residual=residual)
