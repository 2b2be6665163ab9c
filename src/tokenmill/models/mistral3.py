"""Ministral 3 (and Devstral 2), and Mistral Small 4, which has latent attention and experts.

Both multiply a query by 1 + beta * log(1 + position // original context).
"""

from dataclasses import replace
from typing import Any, ClassVar

from ..layers import MixerSpec, MoESpec, QueryScales
from ..layers.scaled_queries import ScaledQueryAttentionSpec
from .decoder import Decoder
from .deepseek import DeepSeekMoE, LatentDecoder
from .llama import Llama
from .mistral import Mistral

_YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


def _add_query_scales(model: Decoder) -> QueryScales | None:
    """Adds the table of query scales to the `model` and returns it, unless beta is 0 or absent."""
    rope = model.rotary.settings
    if rope.values.get("llama_4_scaling_beta", 0) == 0:
        return None
    period = rope.count("original_max_position_embeddings")
    scales = QueryScales(model.context, period=period, strength=rope.positive("llama_4_scaling_beta"), shift=0)
    model.tables["query scales"] = scales
    return scales


class Ministral3(Llama):
    names = ("ministral3", "Ministral3ForCausalLM")
    wrappers = Mistral.wrappers

    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "rope_parameters": _YARN | {"factor": 16.0, "original_max_position_embeddings": 16384},
    }

    def configure(self) -> None:
        super().configure()
        self.query_scales = _add_query_scales(self)

    def mixer(self, index: int) -> MixerSpec:
        window = self.optional_count("sliding_window")
        return self.attention(ScaledQueryAttentionSpec, window=window, query_scales=self.query_scales)


class Mistral4(LatentDecoder, DeepSeekMoE):
    names = ("mistral4", "Mistral4ForCausalLM")
    wrappers = Mistral.wrappers

    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 1048576,
        "q_lora_rank": 1024,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "rope_parameters": _YARN | {"factor": 128.0, "original_max_position_embeddings": 8192},
    }

    def configure(self) -> None:
        share = self.config.count("qk_rope_head_dim") / self.rope_span()
        self.config = self.config.with_defaults({"partial_rotary_factor": share})
        super().configure()
        self.query_scales = _add_query_scales(self)

    def rope_span(self) -> int:
        return self.config.count("qk_nope_head_dim") + self.config.count("qk_rope_head_dim")

    def mscale(self) -> float:
        """Here `mscale_all_dim` only cancels `mscale`, as in Ministral 3: Mistral's own settings switch the factor off.

        vLLM and SGLang follow those. transformers 5.27 applies DeepSeek's, and gets scores 2.2 times as large.
        """
        return 1.0

    def mixer(self, index: int) -> MixerSpec:
        return replace(self.latent_attention(), query_scales=self.query_scales)

    def routed(self, spec: MoESpec) -> MoESpec:
        config = self.config
        if config.count("topk_group", 1) != config.count("n_group", 1):
            raise ValueError(f"a topk_group other than n_group in {config.origin} is not supported for Mistral 4")
        normalize = "chosen" if config.flag("norm_topk_prob", False) else None
        return replace(spec, routing={**spec.routing, "normalize": normalize})
