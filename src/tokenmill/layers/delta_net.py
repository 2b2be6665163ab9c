"""The gated delta network: a short convolution, and then a memory of fixed size in the place of attention."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import ops
from ..cache import ForwardBatch, RecurrentCacheSpec, StateSlots
from .linear import Linear, Rows
from .loader import Loader, Part
from .norm import NormSpec


@dataclass(frozen=True)
class DeltaNetSpec:
    hidden_size: int
    key_heads: int
    key_size: int
    heads: int
    value_size: int
    taps: int
    activation: str
    norm: NormSpec

    @property
    def divisible(self) -> tuple[int, str]:
        return self.key_heads, "key heads in its recurrent layers"

    def load(self, loader: Loader, block: str) -> "DeltaNet":
        return DeltaNet(loader, f"{block}.linear_attn", self)


def _by_part(heads: int, own: slice, sizes: list[int]) -> torch.Tensor:
    """Checkpoints keep each key head's parts together. This order of rows keeps each part's `own` heads together."""
    rows = torch.arange(heads * sum(sizes)).view(heads, -1)[own]
    return torch.cat([part.flatten() for part in rows.split_with_sizes(sizes, 1)])


class DeltaNet:
    group = None  # the gates take floats, since their errors would build up from token to token

    def __init__(self, loader: Loader, prefix: str, spec: DeltaNetSpec) -> None:
        shard = loader.shard
        key_heads = spec.key_heads
        repeats = spec.heads // spec.key_heads
        own = shard.of(key_heads)
        own_heads = shard.of(key_heads, repeats)
        self._spec = replace(spec, key_heads=own.stop - own.start, heads=own_heads.stop - own_heads.start)
        sizes = [spec.key_size, spec.key_size, repeats * spec.value_size]  # of a key head's q, k and v
        self._widths = [self._spec.key_heads * size for size in sizes]
        channels = key_heads * sum(sizes)
        memory = self._spec.heads, spec.key_size, spec.value_size
        self.cache_spec = RecurrentCacheSpec((spec.taps - 1, sum(self._widths)), memory)

        rows = Part(
            f"{prefix}.in_proj_qkvz", channels + key_heads * sizes[2], _by_part(key_heads, own, [*sizes, sizes[2]])
        )
        self.qkvz = loader.merged_column_parallel(spec.hidden_size, [rows], False)
        name = f"{prefix}.in_proj_ba.weight"
        order = _by_part(key_heads, own, [repeats, repeats])
        self.gates = Linear(
            loader.pack(name, loader.tensors.read(name, (2 * spec.heads, spec.hidden_size))[order], None)
        )
        taps = loader.floats(f"{prefix}.conv1d.weight", (channels, 1, spec.taps))[:, 0]
        parts = taps.split_with_sizes([key_heads * size for size in sizes])
        self.taps = torch.cat([part[shard.of(key_heads, size)] for part, size in zip(parts, sizes, strict=True)])
        self.step_bias = loader.vector(f"{prefix}.dt_bias", spec.heads)[own_heads]
        self.rates = -loader.vector(f"{prefix}.A_log", spec.heads).exp()[own_heads]
        self.norm = spec.norm.load(loader, f"{prefix}.norm", spec.value_size)
        shape = (spec.hidden_size, key_heads * sizes[2])
        columns = shard.of(key_heads, sizes[2])
        self.out = loader.row_parallel(f"{prefix}.out_proj", shape, columns, False)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: StateSlots, residual: torch.Tensor | None) -> torch.Tensor:
        spec = self._spec
        tokens = x.shape[0]
        where: dict[str, Any] = {"starts": batch.query_starts, "slots": batch.state_slots, "fresh": batch.fresh}
        qkv, z = self.qkvz(x).split_with_sizes([sum(self._widths), self._widths[2]], 1)
        qkv = ops.causal_conv(
            qkv, self.taps, activation=spec.activation, state=cache.conv_state, state_out=cache.conv_state, **where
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
            state=cache.ssm_state,
            state_out=cache.ssm_state,
            **where,
        )
        return self.out(ops.activate(z, "silu", times=self.norm(mixed).flatten(1)), residual=residual)
