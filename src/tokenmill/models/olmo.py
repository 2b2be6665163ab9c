"""OLMo 2 and 3: norms after each branch and none before, and norms of the queries and keys that span all heads."""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch

from ..cache import CacheSpec, ForwardBatch, KVPages, LayerCache
from ..layers import (
    Attention,
    AttentionSpec,
    Block,
    FeedForward,
    FeedForwardSpec,
    Loader,
    Mixer,
    MixerSpec,
    NormSpec,
    RMSNorm,
    Rotary,
    Rows,
)
from ..layers.block import wanted_rows
from ..layers.parallel_norm import ParallelRMSNorm
from ..layers.rotary import local_settings
from .decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class OlmoAttentionSpec(AttentionSpec):
    wide_norm: NormSpec

    def load(self, loader: Loader, block: str) -> Attention:
        return OlmoAttention(loader, block, self)


class OlmoAttention(Attention):
    spec: OlmoAttentionSpec

    def __init__(self, loader: Loader, block: str, spec: OlmoAttentionSpec) -> None:
        super().__init__(loader, block, spec)
        shard = loader.shard
        held = [shard._replace(rank=rank).of_heads(spec.num_heads, spec.kv.num_kv_heads) for rank in range(shard.ranks)]
        copies = [kv_heads for _, kv_heads in held].count(self.kv_heads)
        self._q_norm = self._norm(loader, f"{block}.self_attn.q_norm", self.heads, spec.num_heads, copies=1)
        self._k_norm = self._norm(loader, f"{block}.self_attn.k_norm", self.kv_heads, spec.kv.num_kv_heads, copies)

    def _norm(self, loader: Loader, name: str, own: range, heads: int, copies: int) -> RMSNorm | ParallelRMSNorm:
        """Loads a norm of so many `heads`. The `own` ones are on `copies` ranks, and must count once in the mean."""
        head_dim = self.spec.kv.head_dim
        whole = self.spec.wide_norm.load(loader, name, heads * head_dim)
        if loader.shard.ranks == 1:
            return whole
        part = RMSNorm(weight=whole.weight[own.start * head_dim : own.stop * head_dim], eps=whole.eps)
        return ParallelRMSNorm(loader, part, width=heads * head_dim * copies)

    def __call__(self, x: Rows, batch: ForwardBatch, cache: KVPages, residual: torch.Tensor | None) -> torch.Tensor:
        q, k, v = self.project(x)
        q = cast(torch.Tensor, self._q_norm.to_format(q.flatten(1), q.dtype)).view(q.shape)
        k = cast(torch.Tensor, self._k_norm.to_format(k.flatten(1), k.dtype)).view(k.shape)
        return self.out(self.attend(q, k, v, batch, cache), residual=residual)


@dataclass(frozen=True)
class PostNormBlock:
    """Computes x += norm(mixer(x)), and then x += norm(mlp(x))."""

    mixer: Mixer
    post_mixer_norm: RMSNorm
    mlp: FeedForward
    post_mlp_norm: RMSNorm

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def __call__(
        self, x: torch.Tensor, batch: ForwardBatch, cache: LayerCache, rows: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = wanted_rows(self.post_mixer_norm.added_to(x, self.mixer(x, batch, cache, residual=None)), rows)
        return self.post_mlp_norm.added_to(x, self.mlp(x, residual=None)) if len(x) else x


class Olmo2(Decoder):
    names = ("olmo2", "Olmo2ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {"rms_norm_eps": 1e-5}

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(OlmoAttentionSpec, wide_norm=self.norms)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp()

    def assemble(self, loader: Loader, name: str, mixer: MixerSpec, mlp: FeedForwardSpec) -> Block:
        return PostNormBlock(
            mixer=mixer.load(loader, name),
            post_mixer_norm=self.load_norm(loader, f"{name}.post_attention_layernorm"),
            mlp=mlp.load(loader, name),
            post_mlp_norm=self.load_norm(loader, f"{name}.post_feedforward_layernorm"),
        )


class Olmo3(Olmo2):
    """Three layers in four have a window, and RoPE's scaling applies only to the others."""

    names = ("olmo3", "Olmo3ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = Olmo2.defaults | {"rope_theta": 5e5, "sliding_window": 4096}

    def configure(self) -> None:
        super().configure()
        settings = local_settings(self.config, self.rotary.base)
        self.local_rotary = self.tables["local"] = Rotary(settings, self.kv.head_dim, self.context)

    def mixer(self, index: int) -> MixerSpec:
        if not self.is_of_type(index, "sliding_attention", (index + 1) % 4 > 0):
            return super().mixer(index)
        window = self.optional_count("sliding_window")
        return self.attention(OlmoAttentionSpec, wide_norm=self.norms, rotary=self.local_rotary, window=window)
