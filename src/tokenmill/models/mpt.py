"""MPT: LayerNorm, ALiBi in the place of RoPE, and an MLP without a gate. Nothing has a bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from .. import ops
from ..checkpoints import Config
from ..layers import Attention, AttentionSpec, FeedForwardSpec, Loader, MixerSpec, RMSNorm
from ..layers.attention import AttentionNames
from ..layers.linear import Rows
from ..layers.norm import LayerNorm
from .decoder import Decoder

_NAMES = AttentionNames(module="attn", qkv="Wqkv", out="out_proj")


@dataclass(frozen=True, kw_only=True)
class ClippedAttentionSpec(AttentionSpec):
    clip_qkv: float

    def load(self, loader: Loader, block: str) -> Attention:
        return ClippedAttention(loader, block, self)


class ClippedAttention(Attention):
    """Clamps queries, keys and values to `clip_qkv`."""

    def __init__(self, loader: Loader, block: str, spec: ClippedAttentionSpec) -> None:
        super().__init__(loader, block, spec)
        self._limit = torch.full((1, 1), spec.clip_qkv, device=loader.device)
        self._inverse = 1 / self._limit

    def project(self, x: Rows) -> Sequence[torch.Tensor]:
        qkv = self.qkv(x)
        ops.mul(qkv, self._inverse, out=qkv)
        return self.split(ops.activate(qkv, "hardtanh", times=self._limit.expand(len(qkv), 1), out=qkv))


class MPT(Decoder):
    names = ("mpt", "MPTForCausalLM", "MptForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {"hidden_act": "gelu", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    eps_key = "layer_norm_epsilon"
    roots: ClassVar[dict[str, str]] = {"transformer": ""}
    embedding_name = "wte"
    layers_name = "blocks"
    final_norm_name = "norm_f"
    mixer_norm_name = "norm_1"
    mlp_norm_name = "norm_2"
    has_rope = False

    def text_config(self, config: Config) -> Config:
        return config.with_counts(
            hidden_size="d_model",
            num_attention_heads="n_heads",
            num_hidden_layers="n_layers",
            max_position_embeddings="max_seq_len",
        )

    def configure(self) -> None:
        super().configure()
        config = self.config
        config.choice("norm_type", ("low_precision_layernorm", "layernorm"), "layernorm")
        config.require(no_bias=True, block_overrides=None, final_logit_softcapping=None)
        config.section("ffn_config").require(ffn_type="mptmlp", ffn_act_fn={"name": "gelu", "approximate": "none"})
        config.section("attn_config").require(
            attn_type="multihead_attention",
            alibi=True,
            rope=False,
            qk_ln=False,
            qk_gn=False,
            prefix_lm=False,
            sliding_window_size=-1,
            attn_logit_softcapping=None,
        )
        by_width = config.values.get("logit_scale") == "inv_sqrt_d_model"
        self.logit_scale = self.hidden_size**-0.5 if by_width else config.positive("logit_scale", 1)

    def mixer(self, index: int) -> MixerSpec:
        own = self.config.section("attn_config")
        settings: dict[str, Any] = {
            "names": _NAMES,
            "alibi_bias_max": own.positive("alibi_bias_max", 8),
            "scale": own.positive("softmax_scale", self.kv.head_dim**-0.5),
        }
        if own.values.get("clip_qkv"):
            return self.attention(ClippedAttentionSpec, clip_qkv=own.positive("clip_qkv"), **settings)
        return self.attention(**settings)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        size = max(int(self.hidden_size * self.config.positive("expansion_ratio", 4)), 1)
        return self.mlp(size, name="ffn", projections=(None, "up_proj", "down_proj"))

    def load_norm(self, loader: Loader, name: str) -> RMSNorm:
        return LayerNorm(weight=loader.vector(f"{name}.weight", self.hidden_size), eps=self.norms.eps)
