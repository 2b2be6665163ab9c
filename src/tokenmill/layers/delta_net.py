"""Gated DeltaNet, a linear attention: a short causal convolution, and then a recurrent state of fixed size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .. import ops
from ..cache import ForwardBatch, RecurrentCacheSpec, StateSlots
from ..checkpoints import Tensors
from .linear import Linear, Rows
from .loader import Loader, Part
from .norm import NormSpec
from .recurrent import RecurrentMixer, RecurrentSpec, carrying, own_elements


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    hidden_size: int
    num_k_heads: int
    head_k_dim: int
    num_v_heads: int
    head_v_dim: int
    conv_kernel_size: int
    activation: str
    norm: NormSpec

    @property
    def divisible(self) -> tuple[int, str]:
        return self.num_k_heads, "key heads in its recurrent layers"

    def load(self, loader: Loader, block: str) -> "DeltaNet":
        return DeltaNet(loader, f"{block}.linear_attn", self)


def _own_parts(
    tensors: Tensors, prefix: str, fused: str, apart: dict[str, list[int]], num_k_heads: int, own: slice
) -> list[Part]:
    """Returns the rows of an input projection that belong to the `own` key heads, part by part.

    Qwen3.5 stores the matrices `apart`, each of which lists its parts' rows for one key head, and holds one whole part
    after another. Qwen3-Next stores all these parts in the one matrix `fused`, key head by key head.
    """
    if f"{prefix}.{fused}.weight" in tensors:
        sizes = [size for sizes in apart.values() for size in sizes]
        rows = torch.arange(num_k_heads * sum(sizes)).view(num_k_heads, -1)
        parts = rows[own].split_with_sizes(sizes, 1)
        return [Part(f"{prefix}.{fused}", rows.numel(), torch.cat([part.flatten() for part in parts]))]
    return [
        Part(f"{prefix}.{name}", num_k_heads * sum(sizes), _own_rows(num_k_heads, own, sizes))
        for name, sizes in apart.items()
    ]


def _own_rows(num_k_heads: int, own: slice, sizes: list[int]) -> torch.Tensor:
    """Returns the rows of the `own` key heads, where one whole part follows another and a head has `sizes` of each."""
    return own_elements(*((num_k_heads, own, size) for size in sizes))


class DeltaNet(RecurrentMixer):
    """Holds this rank's key heads, with the value heads that read them."""

    input_format = None  # the gates take floats, since their errors would build up from token to token

    def __init__(self, loader: Loader, prefix: str, spec: DeltaNetSpec) -> None:
        shard = loader.shard
        num_k_heads = spec.num_k_heads
        repeats = spec.num_v_heads // spec.num_k_heads
        own = shard.of(num_k_heads)
        own_heads = shard.of(num_k_heads, repeats)
        self._spec = replace(spec, num_k_heads=own.stop - own.start, num_v_heads=own_heads.stop - own_heads.start)
        sizes = [spec.head_k_dim, spec.head_k_dim, repeats * spec.head_v_dim]  # of a key head's q, k and v
        self._widths = [self._spec.num_k_heads * size for size in sizes]
        channels = num_k_heads * sum(sizes)
        ssm_shape = self._spec.num_v_heads, spec.head_k_dim, spec.head_v_dim
        self.cache_spec = RecurrentCacheSpec(
            conv_shape=(spec.conv_kernel_size - 1, sum(self._widths)),
            ssm_shape=ssm_shape,
            journal_widths=(sum(self._widths), 2 * self._spec.num_v_heads),
        )

        tensors = loader.tensors
        apart = {"in_proj_qkv": sizes, "in_proj_z": sizes[2:]}
        parts = _own_parts(tensors, prefix, "in_proj_qkvz", apart, num_k_heads, own)
        self.qkvz = loader.merged_column_parallel(spec.hidden_size, parts, False)
        apart = {"in_proj_b": [repeats], "in_proj_a": [repeats]}
        parts = _own_parts(tensors, prefix, "in_proj_ba", apart, num_k_heads, own)
        gates = [tensors.read(f"{name}.weight", (count, spec.hidden_size))[rows] for name, count, rows in parts]
        self.gates = Linear(loader.pack(f"{parts[0].name}.weight", torch.cat(gates), None))
        conv_weight = loader.floats(f"{prefix}.conv1d.weight", (channels, 1, spec.conv_kernel_size))[:, 0]
        self.conv_weight = conv_weight[_own_rows(num_k_heads, own, sizes)]
        self.dt_bias = loader.vector(f"{prefix}.dt_bias", spec.num_v_heads)[own_heads]
        self.decay_rates = -loader.vector(f"{prefix}.A_log", spec.num_v_heads).exp()[own_heads]
        self.norm = spec.norm.load(loader, f"{prefix}.norm", spec.head_v_dim)
        shape = (spec.hidden_size, num_k_heads * sizes[2])
        columns = shard.of(num_k_heads, sizes[2])
        self.out = loader.row_parallel(f"{prefix}.out_proj", shape, columns, False)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: StateSlots, residual: torch.Tensor | None) -> torch.Tensor:
        qkv, z = self.qkvz(x).split_with_sizes([sum(self._widths), self._widths[2]], 1)
        mixed = self.advance([qkv, self.gates(x)], batch, cache)
        return self.out(ops.activate(z, "silu", times=self.norm(mixed).flatten(1)), residual=residual)

    def recur(self, inputs: Sequence[torch.Tensor], batch: ForwardBatch, cache: StateSlots) -> torch.Tensor:
        spec = self._spec
        qkv, gates = inputs
        tokens = len(qkv)
        qkv = ops.causal_conv(qkv, self.conv_weight, activation=spec.activation, **carrying(cache.conv_state, batch))
        q, k, v = qkv.split_with_sizes(self._widths, 1)
        beta, dt = gates.split_with_sizes([spec.num_v_heads] * 2, 1)
        return ops.gated_delta_rule(
            q.view(tokens, spec.num_k_heads, -1),
            k.view(tokens, spec.num_k_heads, -1),
            v.view(tokens, spec.num_v_heads, -1),
            ops.activate(dt, "softplus", bias=self.dt_bias, times=self.decay_rates.expand(tokens, -1)),
            ops.activate(beta, "sigmoid"),
            l2_norm_eps=1e-6,
            stepwise=True,  # so that no result depends on how a prompt is cut into steps
            **carrying(cache.ssm_state, batch),
        )
