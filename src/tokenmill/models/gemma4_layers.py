"""The attention, the experts and the block that only Gemma 4 has."""

from dataclasses import dataclass

import torch

from .. import ops
from ..cache import CacheSpec, ForwardBatch, KVPages, LayerCache
from ..layers import Attention, AttentionSpec, Linear, Loader, MLPSpec, MoESpec, NormSpec, Part, Rows
from ..layers.block import Block, wanted_rows
from ..layers.moe import load_experts
from ..layers.paged import normed_heads
from ..layers.per_layer_embedding import PerLayerBatch, PerLayerBranch


@dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec(AttentionSpec):
    v_norm: NormSpec
    k_is_v: bool  # the values are the keys, as they are before their norm and RoPE

    def load(self, loader: Loader, block: str) -> "Gemma4Attention":
        return Gemma4Attention(loader, block, self)


class Gemma4Attention(Attention):
    """Attention with a norm of each head of the values."""

    spec: Gemma4AttentionSpec

    def __init__(self, loader: Loader, block: str, spec: Gemma4AttentionSpec) -> None:
        super().__init__(loader, block, spec)
        norm = spec.v_norm.load(loader, f"{block}.self_attn.v_norm", spec.kv.head_dim)
        self._v_norm = ops.Norm(norm.weight, eps=norm.eps)

    def parts(self, prefix: str, q_rows: slice, kv_rows: slice) -> list[Part]:
        q, k, v = super().parts(prefix, q_rows, kv_rows)
        return [q, k] if self.spec.k_is_v else [q, k, v]

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, k, *rest = self.project(x)
        v = normed_heads(k if self.spec.k_is_v else rest[0], self._v_norm)
        return self.out(self.attend(q, k, v, batch, cache), residual=residual)


@dataclass(frozen=True, kw_only=True)
class Gemma4MoESpec(MoESpec):
    dense: MLPSpec
    norms: NormSpec

    def load(self, loader: Loader, block: str) -> "Gemma4MoE":
        return Gemma4MoE(loader, block, self)


class Gemma4MoE:
    """Computes norm(mlp(x)) + norm(experts(x)).

    The MLP, the experts and the router each have a norm of the same input. So `x` comes normalised without weights,
    and each multiplies it by its own.
    """

    input_format = None

    def __init__(self, loader: Loader, block: str, spec: Gemma4MoESpec) -> None:
        sizes = self._sizes = spec.experts
        width = sizes.hidden_size
        router = f"{block}.router.proj.weight"
        self.router = Linear(loader.pack(router, loader.tensors.read(router, (sizes.count, width)), None))
        self.dense = spec.dense.load(loader, block)
        self.experts = load_experts(loader, block, sizes, spec.activation)
        self._router_weights = loader.vector(f"{block}.router.scale", width) * width**-0.5
        self._dense_weights = loader.vector(f"{block}.pre_feedforward_layernorm.weight", width)
        self._expert_weights = loader.vector(f"{block}.pre_feedforward_layernorm_2.weight", width)
        self._expert_scales = loader.vector(f"{block}.router.per_expert_scale", sizes.count)[:, None]
        self._dense_norm = spec.norms.load(loader, f"{block}.post_feedforward_layernorm_1", width)
        self._expert_norm = spec.norms.load(loader, f"{block}.post_feedforward_layernorm_2", width)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        logits = self.router(ops.mul(x, self._router_weights))
        weights, chosen = ops.route(logits, self._sizes.top_k, normalize="chosen")
        ops.mul(weights, ops.embedding(chosen, self._expert_scales).view(weights.shape), out=weights)
        routed = self.experts(ops.mul(x, self._expert_weights), weights, chosen, None)
        dense = self.dense(ops.mul(x, self._dense_weights), None)
        total = self._expert_norm.added_to(self._dense_norm(dense), routed)
        return total if residual is None else ops.add(total, residual, out=total)


@dataclass(frozen=True)
class Gemma4Block:
    """A sandwich block, then the branch for the layer's own input if there is one, and then a factor on the whole."""

    index: int
    sandwich: Block
    per_layer: PerLayerBranch | None
    scalar: torch.Tensor  # [1]

    @property
    def cache_spec(self) -> CacheSpec:
        return self.sandwich.cache_spec

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = self.sandwich(x, batch, cache, rows)
        if not len(x):
            return x
        if self.per_layer:
            assert isinstance(batch, PerLayerBatch)
            x = self.per_layer(x, wanted_rows(batch.per_layer_inputs[:, self.index], rows))
        return ops.mul(x, self.scalar, out=x)
