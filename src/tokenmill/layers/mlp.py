"""The MLP: gated, as SwiGLU and GeGLU are, or plain."""

from dataclasses import dataclass

import torch

from .. import ops
from ..checkpoints import Config
from .linear import Linear, Rows, common_input_format
from .loader import Loader

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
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
    # The names of gate, up and down. A plain MLP has no gate. A name given twice is one matrix, with the gate first.
    projections: tuple[str | None, str, str] = ("gate_proj", "up_proj", "down_proj")
    out_scale: float = 1.0

    @property
    def divisible(self) -> tuple[int, str]:
        return self.intermediate_size, "channels in an MLP"

    def load(self, loader: Loader, block: str) -> "MLP":
        return MLP(loader, block, self)


class MLP:
    """Computes down(activation(gate(x)) * up(x)) or, without a gate, down(activation(up(x))).

    Gate and up are column parallel, and down is row parallel.
    """

    def __init__(self, loader: Loader, block: str, spec: MLPSpec) -> None:
        prefix = f"{block}.{spec.name}"
        gate, up, down = spec.projections
        size = spec.intermediate_size
        channels = loader.shard.of_channels(size)
        merged = gate == up

        def projection(name: str, first_row: int) -> Linear:
            shape = (2 * size if merged else size, spec.hidden_size)
            rows = slice(first_row + channels.start, first_row + channels.stop)
            return loader.column_parallel(f"{prefix}.{name}", shape, spec.bias, rows)

        self.gate = projection(gate, 0) if gate else None
        self.up = projection(up, size if merged else 0)
        self.down = loader.row_parallel(f"{prefix}.{down}", (spec.hidden_size, size), channels, spec.bias)
        self.spec = spec
        self.input_format = common_input_format([self.gate or self.up, self.up])
        self._fused = self.gate is not None and self.up.fuses_with(self.gate)

    def __call__(self, x: Rows, residual: torch.Tensor | None) -> torch.Tensor:
        activation = self.spec.activation
        if self.gate is None:
            hidden = self.up(x, activation=activation)
        elif self._fused:
            hidden = self.up(x, gate=self.gate.weight, gate_bias=self.gate.bias, activation=activation)
        else:
            hidden = ops.activate(self.gate(x), activation, times=self.up(x))
        return self.down(hidden, residual=residual, scale=self.spec.out_scale)
