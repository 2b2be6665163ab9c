"""Qwen 1: Llama with one biased matrix for QKV. Past `seq_length`, it has NTK scaling of RoPE and LogN attention."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from .. import ops
from ..checkpoints import Config
from ..layers import FeedForwardSpec, MixerSpec, Rotary
from ..layers.attention import AttentionNames
from ..layers.rotary import Contexts, QueryScales
from ..layers.scaled_queries import ScaledQueryAttentionSpec
from .decoder import Decoder

_NAMES = AttentionNames(module="attn", qkv="c_attn", out="c_proj")


class SteppedNTKRotary(Rotary):
    """Its base grows each time that the context doubles past the trained one.

    Qwen's own code takes the step from the prompt's length. Here it comes from the context that the model is loaded
    with, so that a token's result never depends on a sequence's length.
    """

    def __init__(self, config: Config, head_dim: int, contexts: Contexts) -> None:
        super().__init__(config, head_dim, contexts.default)
        self.contexts = contexts

    def resize(self, context: int) -> None:
        alpha = 2 ** math.ceil(math.log2(max(context / self.contexts.default, 1)) + 1) - 1
        width = 2 * self.pairs
        self._long, _ = ops.rope_frequencies(width, self.base * alpha ** (width / max(width - 2, 1)))
        super().resize(context)


class LogNScales(QueryScales):
    """Past the `period`, the query of token number n is multiplied by the logarithm of n to that base."""

    def _rows(self, positions: torch.Tensor) -> Sequence[torch.Tensor]:
        return [((positions[:, None] + 1).double().log() / math.log(max(self._period, 2))).clamp(min=1).float()]


class Qwen1(Decoder):
    names = ("qwen", "QWenLMHeadModel")

    defaults: ClassVar[dict[str, Any]] = {"layer_norm_epsilon": 1e-6}
    eps_key = "layer_norm_epsilon"
    roots: ClassVar[dict[str, str]] = {"transformer": ""}
    embedding_name = "wte"
    layers_name = "h"
    final_norm_name = "ln_f"
    mixer_norm_name = "ln_1"
    mlp_norm_name = "ln_2"

    def text_config(self, config: Config) -> Config:
        rope = {
            "rope_theta": config.positive("rotary_emb_base", 1e4),
            "partial_rotary_factor": config.positive("rotary_pct", 1),
        }
        return config.with_defaults(rope).with_counts(head_dim="kv_channels")

    def configure(self) -> None:
        config = self.config
        self.kv = self.kv_heads_of(config)
        self.bias = not config.flag("no_bias", True)
        trained = min(config.count("seq_length", self.context), self.context)
        longest = self.context if config.flag("use_dynamic_ntk", True) else trained
        self.tables["rotary"] = self.rotary = SteppedNTKRotary(config, self.kv.head_dim, Contexts(trained, longest))
        self.query_scales = None
        if longest > trained and config.flag("use_logn_attn", True):
            self.tables["query_scales"] = self.query_scales = LogNScales(trained, period=trained, strength=1)

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(
            ScaledQueryAttentionSpec, query_scales=self.query_scales, names=_NAMES, qkv_bias=True, out_bias=self.bias
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        """The config's size counts the channels of the gate and of up together."""
        size = -(-self.config.count("intermediate_size") // 2)
        return self.mlp(size, projections=("w2", "w1", "c_proj"), bias=self.bias)
