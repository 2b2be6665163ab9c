"""The gated delta network: a short convolution, and then a memory of fixed size in the place of attention."""

from dataclasses import dataclass
from typing import Any

import torch

from .. import ops
from ..cache import RecurrentState, StateSlots
from ..formats import BatchPlan
from .linear import Linear, Rows
from .loader import Loader, Part
from .norm import NormSpec


@dataclass(frozen=True)
class DeltaNetSpec:
    width: int
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    taps: int
    activation: str
    norm: NormSpec

    def load(self, loader: Loader, block: str) -> "DeltaNet":
        return DeltaNet(loader, f"{block}.linear_attn", self)


def _by_part(heads: int, sizes: list[int]) -> torch.Tensor:
    """Checkpoints keep each key head's parts together. This order of rows keeps each part's heads together."""
    rows = torch.arange(heads * sum(sizes)).view(heads, -1)
    return torch.cat([part.flatten() for part in rows.split_with_sizes(sizes, 1)])


class DeltaNet:
    group = None  # the gates take floats, since their errors would build up from token to token

    def __init__(self, loader: Loader, prefix: str, spec: DeltaNetSpec) -> None:
        self._spec, repeats = spec, spec.heads // spec.key_heads
        keys, values = spec.key_heads * spec.key_size, spec.heads * spec.value_size
        self._widths, channels = [keys, keys, values], 2 * keys + values
        self.state = RecurrentState((spec.taps - 1, channels), (spec.heads, spec.key_size, spec.value_size))

        order = _by_part(spec.key_heads, [spec.key_size] * 2 + [repeats * spec.value_size] * 2)
        self.qkvz = loader.project_from(spec.width, [Part(f"{prefix}.in_proj_qkvz", len(order), order)], False)
        name, order = f"{prefix}.in_proj_ba.weight", _by_part(spec.key_heads, [repeats, repeats])
        self.gates = Linear(loader.pack(name, loader.tensors.read(name, (len(order), spec.width))[order], None))
        self.taps = loader.floats(f"{prefix}.conv1d.weight", (channels, 1, spec.taps))[:, 0]
        self.step_bias = loader.vector(f"{prefix}.dt_bias", spec.heads)
        self.rates = -loader.vector(f"{prefix}.A_log", spec.heads).exp()
        self.norm = spec.norm.load(loader, f"{prefix}.norm", spec.value_size)
        self.out = loader.project(f"{prefix}.out_proj", (spec.width, values))

    def __call__(self, x: Rows, plan: BatchPlan, cache: StateSlots, residual: torch.Tensor | None) -> torch.Tensor:
        spec, tokens = self._spec, x.shape[0]
        where: dict[str, Any] = {"starts": plan.query_starts, "slots": plan.state_slots, "fresh": plan.fresh}
        qkv, z = self.qkvz(x).split_with_sizes([sum(self._widths), self._widths[2]], 1)
        qkv = ops.causal_conv(
            qkv, self.taps, activation=spec.activation, state=cache.inputs, state_out=cache.inputs, **where
        )
        q, k, v = qkv.split_with_sizes(self._widths, 1)
        beta, step = self.gates(x).split_with_sizes([spec.heads] * 2, 1)
        mixed = ops.gated_delta_rule(
            q.view(tokens, spec.key_heads, -1),
            k.view(tokens, spec.key_heads, -1),
            v.view(tokens, spec.heads, -1),
            ops.activate(step, "softplus", bias=self.step_bias, times=self.rates.expand(tokens, -1)),
            ops.activate(beta, "sigmoid"),
            l2_norm_eps=1e-6,
            stepwise=True,  # so that no result depends on how a prompt is cut into steps
            state=cache.memory,
            state_out=cache.memory,
            **where,
        )
        return self.out(ops.activate(z, "silu", times=self.norm(mixed).flatten(1)), residual=residual)
