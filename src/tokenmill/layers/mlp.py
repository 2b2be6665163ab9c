"""The gated MLP: SwiGLU, GeGLU and their like."""

from dataclasses import dataclass

import torch

from .. import ops
from ..checkpoints import Config
from .linear import Rows, common_input_format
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
    """Returns `ops.activate`'s name for the activation that the config gives under `key`."""
    name = config.text(key, "silu")
    if name not in _ACTIVATIONS:
        raise ValueError(f"{config.origin} asks for the activation {name!r}; known are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


@dataclass(frozen=True, kw_only=True)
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
        return GatedMLP(loader, block, self)


class GatedMLP:
    """Computes down(activation(gate(x)) * up(x)). Gate and up are column parallel, and down is row parallel."""

    def __init__(self, loader: Loader, block: str, spec: MLPSpec) -> None:
        prefix = f"{block}.{spec.name}"
        shape = (spec.intermediate_size, spec.hidden_size)
        channels = loader.shard.of_channels(spec.intermediate_size)
        self.gate = loader.column_parallel(f"{prefix}.gate_proj", shape, spec.bias, channels)
        self.up = loader.column_parallel(f"{prefix}.up_proj", shape, spec.bias, channels)
        self.down = loader.row_parallel(f"{prefix}.down_proj", shape[::-1], channels, spec.bias)
        self.activation = spec.activation
        self.input_format = common_input_format([self.gate, self.up])
        self._fused = self.up.fuses_with(self.gate)

    def __call__(self, x: Rows, residual: torch.Tensor | None) -> torch.Tensor:
        if self._fused:
            gated = self.up(x, gate=self.gate.weight, gate_bias=self.gate.bias, activation=self.activation)
        else:
            gated = ops.activate(self.gate(x), self.activation, times=self.up(x))
        return self.down(gated, residual=residual)
