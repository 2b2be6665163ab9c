"""The layers that vision towers share: patches, RoPE in two dimensions, and blocks that attend without a mask.

A tower runs in stages of bounded work, as a generator, so that the engine can take steps in between.
"""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch

from .. import ops
from .linear import Linear, Projection, as_type
from .loader import ALL, Loader, Part
from .mlp import MLPSpec
from .norm import LayerNorm, NormSpec

T = TypeVar("T")
Stages: TypeAlias = Generator[None, None, T]
Layer: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_STAGE_OPERATIONS = 2e10  # about a tenth of a second on two cores
_ROWS = 128  # a stage takes a multiple of so many patches


class Patches(NamedTuple):
    """A tile's patches in packing order: square by square, and row by row within each square."""

    values: torch.Tensor  # float32 [patches, channel * y * x]
    rows: torch.Tensor  # int64 [patches], on the CPU, as is the next
    columns: torch.Tensor

    @classmethod
    def of(cls, pixels: np.ndarray, size: int, merge: int, device: torch.device) -> "Patches":
        """Cuts `pixels` [height, width, 3] into patches of `size` pixels, in squares of `merge` patches."""
        down, across = pixels.shape[0] // (size * merge), pixels.shape[1] // (size * merge)
        squares = pixels[: down * merge * size, : across * merge * size].reshape(
            down, merge, size, across, merge, size, 3
        )
        values = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * size * size)
        grid = np.indices((down * merge, across * merge)).reshape(2, down, merge, across, merge)
        rows, columns = torch.from_numpy(grid.swapaxes(2, 3).reshape(2, -1))
        return cls(values=torch.from_numpy(np.ascontiguousarray(values)).to(device), rows=rows, columns=columns)


class Rotation(NamedTuple):
    """RoPE with a row of its tables for each patch."""

    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool

    @classmethod
    def axial(
        cls, axes: Sequence[torch.Tensor], frequencies: torch.Tensor, device: torch.device, interleaved: bool = False
    ) -> "Rotation":
        """The first half of the pairs turns by the first of two `axes` of positions, and the rest by the second."""
        sections = [len(frequencies) // 2] * 2
        cos, sin = ops.rope_tables(torch.stack([*axes]), frequencies, sections=sections, interleaved=interleaved)
        return cls(cos=cos.to(device), sin=sin.to(device), interleaved=interleaved)

    def apply(self, x: torch.Tensor, rows: slice, norm: ops.Norm | None = None) -> None:
        """Turns `x` [patches, heads, head_dim], which holds these `rows` of a tile, in place."""
        positions = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=x.device)
        ops.rope(x, self.cos, self.sin, positions, interleaved=self.interleaved, norm=norm)


class TowerNames(NamedTuple):
    """What a checkpoint calls the parts of a block."""

    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, if they are fused
    out: str = "self_attn.out_proj"
    mlp: str = "mlp"
    projections: tuple[str | None, str, str] = (None, "fc1", "fc2")  # as in `MLPSpec`


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    hidden_size: int
    num_layers: int
    num_heads: int
    head_dim: int
    intermediate_size: int
    activation: str
    names: TowerNames
    eps: float = 1e-6
    rms_norm: bool = False  # in the place of LayerNorm
    bias: bool = True

    def norm(self, loader: Loader, name: str, width: int | None = None) -> Layer:
        if self.rms_norm:
            return NormSpec(eps=self.eps).load(loader, name, width or self.hidden_size)
        return LayerNorm.load(loader, name, width or self.hidden_size, self.eps)

    def frequencies(self, base: float) -> torch.Tensor:
        """Returns those of RoPE for two axes that have the same."""
        return ops.rope_frequencies(self.head_dim // 2, base)[0].repeat(2)

    def stage_rows(self, keys: int) -> int:
        """Returns the patches of one stage, if each attends to so many `keys`."""
        each = 2 * self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size + 2 * keys)
        return max(int(_STAGE_OPERATIONS / each) // _ROWS, 1) * _ROWS


def _runs(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def in_stages(layer: Layer, x: torch.Tensor, rows: int) -> Stages[torch.Tensor]:
    """Computes a `layer` that takes each row alone, for so many `rows` at a time. The result is float32."""
    parts = []
    for run in _runs(len(x), rows):
        parts.append(as_type(layer(x[run]), torch.float32))
        yield
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Scope(NamedTuple):
    """The queries of one stage, and the keys among which they attend."""

    queries: slice
    keys: slice
    query_starts: torch.Tensor  # of the windows among each
    kv_starts: torch.Tensor


def whole_tile(spec: TowerSpec, patches: int, device: torch.device) -> list[Scope]:
    """Returns the stages of a block in which each patch sees all."""

    def bounds(count: int) -> torch.Tensor:
        return torch.tensor([0, count], dtype=torch.int32, device=device)

    runs = _runs(patches, spec.stage_rows(patches))
    return [Scope(run, slice(0, patches), bounds(run.stop - run.start), bounds(patches)) for run in runs]


def in_windows(spec: TowerSpec, sizes: Sequence[int], device: torch.device) -> list[Scope]:
    """Returns the stages of a block in which runs of patches of these `sizes` see only themselves."""
    starts = [0, *itertools.accumulate(sizes)]
    scopes = []
    for run in _runs(len(sizes), max(spec.stage_rows(max(sizes)) // max(sizes), 1)):
        rows = slice(starts[run.start], starts[run.stop])
        bounds = torch.tensor(starts[run.start : run.stop + 1], dtype=torch.int32, device=device) - rows.start
        scopes.append(Scope(rows, rows, bounds, bounds))
    return scopes


class VisionBlock:
    """Computes x += attention(norm(x)), and then x += mlp(norm(x))."""

    scale: float | None = None  # as in `ops.attention`

    def __init__(self, loader: Loader, name: str, spec: TowerSpec) -> None:
        self.spec = spec
        names = spec.names
        width = spec.num_heads * spec.head_dim
        self._norms = [spec.norm(loader, f"{name}.{norm}") for norm in names.norms]
        parts = [Part(f"{name}.{part}", 3 * width // len(names.qkv)) for part in names.qkv]
        self._qkv: Projection = loader.merged_column_parallel(spec.hidden_size, parts, spec.bias)
        self._out = loader.row_parallel(f"{name}.{names.out}", (spec.hidden_size, width), ALL, spec.bias)
        self._mlp = MLPSpec(
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            activation=spec.activation,
            bias=spec.bias,
            name=names.mlp,
            projections=names.projections,
        ).load(loader, name)

    def project(self, x: torch.Tensor, rows: slice, rotation: Rotation | None) -> torch.Tensor:
        """Returns the queries, keys and values of `x`, which holds these `rows`, as [patches, 3, heads, head_dim]."""
        qkv = self._qkv(self._norms[0](x)).view(len(x), 3, self.spec.num_heads, -1)
        if rotation:
            rotation.apply(qkv[:, :2].flatten(1, 2), rows)
        return qkv

    def finish(self, x: torch.Tensor, attended: torch.Tensor) -> torch.Tensor:
        """Returns the new residual stream of some patches, given what their heads found."""
        x = self._out(attended, residual=x)
        return self._mlp(self._norms[1](x), residual=x)

    def __call__(self, x: torch.Tensor, scopes: Sequence[Scope], rotation: Rotation | None) -> Stages[torch.Tensor]:
        """Maps the residual stream, float32 [patches, hidden_size], to a new tensor."""
        parts = []
        for scope in scopes:
            parts.append(self.project(x[scope.queries], scope.queries, rotation))
            yield
        q, k, v = (parts[0] if len(parts) == 1 else torch.cat(parts)).unbind(1)
        parts = []
        for queries, keys, query_starts, kv_starts in scopes:
            attended = ops.attention(
                q[queries],
                k[keys],
                v[keys],
                query_starts=query_starts,
                kv_starts=kv_starts,
                scale=self.scale,
                causal=False,
            )
            parts.append(self.finish(x[queries], attended.flatten(1)))
            yield
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def through(blocks: Sequence[VisionBlock], x: torch.Tensor, rotation: Rotation | None = None) -> Stages[torch.Tensor]:
    """Runs blocks in which each patch sees all."""
    scopes = whole_tile(blocks[0].spec, len(x), x.device)
    for block in blocks:
        x = yield from block(x, scopes, rotation)
    return x


def patch_embedding(loader: Loader, name: str, shape: Sequence[int], bias: bool) -> Linear:
    """Loads a convolution of this `shape` as a linear layer.

    One that also spans frames sees an image in each of them, so it takes the sum of the frames' weights.
    """
    weight = loader.tensors.read(f"{name}.weight", shape)
    weight = weight.float().sum(2) if len(shape) == 5 else weight
    shift = loader.vector(f"{name}.bias", shape[0]) if bias else None
    return loader.linear([name], weight.reshape(shape[0], math.prod(weight.shape[1:])), None, shift)
