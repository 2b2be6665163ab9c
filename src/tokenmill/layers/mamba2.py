"""Mamba2 (Dao and Gu, 2024): a short causal convolution, a selective state space scan, and a gated norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch, RecurrentCacheSpec, StateSlots
from ..checkpoints import Config
from ..ops.internal import allocator
from .linear import InputFormat, Rows
from .loader import Loader, Part
from .norm import RMSNorm
from .parallel_norm import ParallelRMSNorm
from .recurrent import RecurrentMixer, RecurrentSpec, carrying, own_elements

_FLOAT32_MAX = torch.finfo(torch.float32).max


def time_step_limits(config: Config, key: str = "time_step_limit") -> tuple[float, float | None]:
    """Returns the least and the largest time step, which is None where there is no limit."""
    match config.values.get(key, [0.0, math.inf]):
        case [int() | float() as least, {"__float__": "Infinity"}] if 0 <= least <= _FLOAT32_MAX:
            return least, None
        case [int() | float() as least, int() | float() as most] if 0 <= least <= min(most, _FLOAT32_MAX):
            return least, most if most <= _FLOAT32_MAX else None  # Nemotron 3 Ultra writes infinity as 1e308
    raise ValueError(f"{key} in {config.origin} must be a least and a largest time step, from 0 to infinity")


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(RecurrentSpec):
    name: str
    hidden_size: int
    num_heads: int
    head_dim: int
    num_groups: int  # of neighbouring heads, which share B and C and are normalised together
    state_size: int
    conv_kernel_size: int
    activation: str
    eps: float
    time_step_limits: tuple[float, float | None]
    conv_bias: bool
    bias: bool  # of both projections
    out_scale: float = 1.0  # multiplies the result before the residual is added

    @property
    def divisible(self) -> tuple[int, str]:
        return self.num_heads, "heads in its recurrent layers"

    def load(self, loader: Loader, block: str) -> "Mamba2":
        return Mamba2(loader, f"{block}.{self.name}", self)


@dataclass(frozen=True)
class GroupRMSNorm:
    """Normalises each of several `groups` of channels by itself."""

    norm: RMSNorm
    groups: int

    def to_format(self, x: torch.Tensor, input_format: InputFormat) -> torch.Tensor:
        """Overwrites `x`, float32 [tokens, channels], and leaves any conversion to the next layer."""
        grouped = x.view(len(x), self.groups, -1)
        ops.rms_norm(grouped, eps=self.norm.eps, out=grouped)
        return ops.mul(x, self.norm.weight, out=x)


class Mamba2(RecurrentMixer):
    """Holds this rank's heads, and the groups that they read.

    Groups are divided as attention's KV heads are: with more ranks than groups, several ranks replicate a group's B
    and C, divide its heads, and compute its norm together.
    """

    def __init__(self, loader: Loader, prefix: str, spec: Mamba2Spec) -> None:
        self._spec = spec
        heads, groups = loader.shard.of_heads(spec.num_heads, spec.num_groups)
        inner_size = spec.num_heads * spec.head_dim
        channels = inner_size + 2 * spec.num_groups * spec.state_size
        conv_weight = loader.floats(f"{prefix}.conv1d.weight", (channels, 1, spec.conv_kernel_size))

        x = (spec.num_heads, heads, spec.head_dim)
        b = (spec.num_groups, groups, spec.state_size)
        convolved = own_elements(x, b, b).to(loader.device)  # x, B and C
        self.conv_weight = conv_weight[convolved, 0]
        self.conv_bias = loader.vector(f"{prefix}.conv1d.bias", channels)[convolved] if spec.conv_bias else None
        rows = own_elements(x, x, b, b, (spec.num_heads, heads, 1))  # the gate, x, B, C and dt
        projected = Part(f"{prefix}.in_proj", inner_size + channels + spec.num_heads, rows)
        self.in_proj = loader.merged_column_parallel(spec.hidden_size, [projected], spec.bias)
        self.input_format = self.in_proj.input_format

        own_heads = slice(heads.start, heads.stop)
        self.dt_bias = loader.vector(f"{prefix}.dt_bias", spec.num_heads)[own_heads]
        self.decay_rates = -loader.vector(f"{prefix}.A_log", spec.num_heads).exp()[own_heads]
        self.skip = loader.vector(f"{prefix}.D", spec.num_heads)[own_heads]

        columns = slice(heads.start * spec.head_dim, heads.stop * spec.head_dim)
        norm = RMSNorm(weight=loader.vector(f"{prefix}.norm.weight", inner_size)[columns], eps=spec.eps)
        self.norm: RMSNorm | GroupRMSNorm | ParallelRMSNorm = norm
        if loader.shard.ranks > spec.num_groups:
            self.norm = ParallelRMSNorm(loader, norm, inner_size // spec.num_groups, groups.start, spec.num_groups)
        elif len(groups) > 1:
            self.norm = GroupRMSNorm(norm=norm, groups=len(groups))
        self.out = loader.row_parallel(f"{prefix}.out_proj", (spec.hidden_size, inner_size), columns, spec.bias)

        self._widths = [len(heads) * spec.head_dim] + [len(groups) * spec.state_size] * 2  # of x, B and C
        self.cache_spec = RecurrentCacheSpec(
            conv_shape=(spec.conv_kernel_size - 1, len(convolved)),
            ssm_shape=(len(heads), spec.state_size, spec.head_dim),
            journal_widths=(len(rows),),
        )

    def __call__(self, x: Rows, batch: ForwardBatch, cache: StateSlots, residual: torch.Tensor | None) -> torch.Tensor:
        gated = self.advance([self.in_proj(x)], batch, cache)
        normed = self.norm.to_format(gated.flatten(1), self.out.input_format)
        return self.out(normed, residual=residual, scale=self._spec.out_scale)

    def recur(self, inputs: Sequence[torch.Tensor], batch: ForwardBatch, cache: StateSlots) -> torch.Tensor:
        spec = self._spec
        [projected] = inputs
        heads = (len(projected), len(self.skip), spec.head_dim)
        groups = (len(projected), -1, spec.state_size)
        gate, xbc, dt = projected.split_with_sizes([self._widths[0], sum(self._widths), len(self.skip)], 1)
        ops.causal_conv(
            xbc,
            self.conv_weight,
            bias=self.conv_bias,
            activation=spec.activation,
            out=xbc,
            **carrying(cache.conv_state, batch),
        )
        values, b, c = xbc.split_with_sizes(self._widths, 1)
        return ops.selective_scan(
            values.view(heads),
            dt,
            self.decay_rates,
            b.view(groups),
            c.view(groups),
            skip=self.skip,
            gate=gate.view(heads),
            dt_bias=self.dt_bias,
            dt_min=spec.time_step_limits[0],
            dt_max=spec.time_step_limits[1],
            out=allocator(gate.device)(heads, torch.float32),  # before its norm, it may pass the range of float16
            **carrying(cache.ssm_state, batch),
        )
