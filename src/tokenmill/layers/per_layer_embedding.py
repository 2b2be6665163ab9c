"""Per-layer embeddings (PLE): each layer takes a small input of its own for every token, beside the residual stream."""

import dataclasses
from dataclasses import dataclass

import torch

from .. import ops
from ..cache import ForwardBatch
from .embedding import look_up
from .loader import Loader
from .norm import NormSpec, RMSNorm
from .quant_mix import head_quant
from .vocabulary import load_embedding

TABLE = "embed_tokens_per_layer"
PROJECTION = "per_layer_model_projection"
NORM = "per_layer_projection_norm"


@dataclass(frozen=True, kw_only=True)
class PerLayerBatch(ForwardBatch):
    per_layer_inputs: torch.Tensor  # float32 [tokens, layers, width]


@dataclass(frozen=True, kw_only=True)
class PerLayerSpec:
    vocab_size: int
    hidden_size: int
    num_layers: int
    width: int  # of one layer's input
    activation: str
    norms: NormSpec


class PerLayerEmbedding:
    """Computes all layers' inputs, (sqrt(width) * table[token] + norm(projection(x) / sqrt(hidden_size))) / sqrt(2).

    The table is vocabulary parallel, and every rank holds the whole projection.
    """

    def __init__(self, loader: Loader, body: str, spec: PerLayerSpec) -> None:
        self._spec = spec
        self._shard = loader.shard
        columns = spec.num_layers * spec.width
        self.table = load_embedding(loader, f"{body}.{TABLE}.weight", (spec.vocab_size, columns))
        self._table_scale = torch.full((1, 1), (spec.width / 2) ** 0.5, device=loader.device)
        matrix = loader.tensors.matrix(f"{body}.{PROJECTION}.weight", (columns, spec.hidden_size))
        # An error here would reach every layer, so it is quantised as finely as the head.
        self.projection = loader.linear([f"{body}.{PROJECTION}"], matrix, head_quant(loader.quant), None)
        self._norm = RMSNorm(weight=loader.vector(f"{body}.{NORM}.weight", spec.width) * 0.5**0.5, eps=spec.norms.eps)

    def __call__(self, x: torch.Tensor, batch: ForwardBatch, tokens: torch.Tensor) -> PerLayerBatch:
        """Returns the batch with the per-layer inputs of its `tokens`. `x` is the start of the residual stream."""
        spec = self._spec
        rows = look_up(tokens, self.table, spec.vocab_size, self._shard)
        ops.mul(rows, self._table_scale, out=rows)
        projected = self.projection(x, scale=spec.hidden_size**-0.5)
        inputs = self._norm.added_to(rows.view(-1, spec.width), projected.view(-1, spec.width))
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(ForwardBatch)}
        return PerLayerBatch(**fields, per_layer_inputs=inputs.view(len(x), spec.num_layers, spec.width))


class PerLayerBranch:
    """Computes x += norm(up(activation(gate(x)) * inputs)). It is small, so every rank holds all of it."""

    def __init__(self, loader: Loader, block: str, spec: PerLayerSpec) -> None:
        self._activation = spec.activation
        self.gate = loader.column_parallel(f"{block}.per_layer_input_gate", (spec.width, spec.hidden_size))
        self.up = loader.column_parallel(f"{block}.per_layer_projection", (spec.hidden_size, spec.width))
        self._norm = spec.norms.load(loader, f"{block}.post_per_layer_input_norm", spec.hidden_size)

    def __call__(self, x: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Returns the new residual stream, for this layer's `inputs` [tokens, width]."""
        return self._norm.added_to(x, self.up(ops.activate(self.gate(x), self._activation, times=inputs)))
