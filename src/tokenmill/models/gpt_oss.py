"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace
from typing import Any, ClassVar

from ..checkpoints import Config
from ..formats.options import SWIGLU_LIMIT
from ..layers import Attention, AttentionSpec, FeedForwardSpec, Loader, MixerSpec, MoE, MoESpec
from .decoder import Decoder

_GATE = {"swiglu_alpha": 1.702, "swiglu_limit": SWIGLU_LIMIT}  # the constants of the activation "swiglu_oai"
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class SinkAttentionSpec(AttentionSpec):
    """Each head has a learned score, its sink, which takes a share of the softmax and has no value."""

    def load(self, loader: Loader, block: str) -> Attention:
        attention = super().load(loader, block)
        sinks = loader.vector(f"{block}.self_attn.sinks", self.num_heads)
        attention.scoring["sinks"] = sinks[attention.heads.start : attention.heads.stop]
        return attention


class BiasedRouterSpec(MoESpec):
    """The router's logits have a bias, which changes the routing weights as well as the ranking."""

    def load(self, loader: Loader, block: str) -> MoE:
        moe = MoE(loader, block, self)
        moe.router = replace(moe.router, bias=loader.vector(f"{moe.prefix}.router.bias", self.experts.count))
        return moe


class GptOss(Decoder):
    names = ("gpt_oss", "GptOssForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
    }

    def configure(self) -> None:
        if "rope_scaling" not in self.config and "rope_parameters" not in self.config:
            self.config = Config(self.config.values | {"rope_scaling": _YARN}, self.config.origin)
        super().configure()
        for key, value in _GATE.items():
            if self.config.positive(key, value) != value:
                raise ValueError(f"{key} in {self.config.origin} is supported only as {value:g}")

    def mixer(self, index: int) -> MixerSpec:
        sliding = self.is_of_type(index, "sliding_attention", index % 2 == 0)
        return self.attention(SinkAttentionSpec, window=self.optional_count("sliding_window") if sliding else None)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        count = "num_experts" if "num_experts" in self.config else "num_local_experts"
        return BiasedRouterSpec(
            experts=replace(self.experts(count, "intermediate_size"), bias=True, transposed=True, interleaved=True),
            activation="swiglu_oai",
            routing={"normalize": "chosen"},
            routers=("router",),
        )
