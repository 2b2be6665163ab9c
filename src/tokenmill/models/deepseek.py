"""DeepSeek V2 and V3: latent attention, and experts that are routed by groups."""

import abc
import math
from dataclasses import replace
from typing import Any, ClassVar

from ..cache import LatentCacheSpec
from ..checkpoints import Config
from ..layers import FeedForwardSpec, LatentSpec, MixerSpec, MoESpec, Rotary
from .decoder import Decoder
from .mtp import MTPLayout


def expert_groups(config: Config) -> dict[str, Any]:
    """Returns the options of `ops.route` for group-limited routing."""
    count = config.count("n_routed_experts")
    groups = config.count("n_group")
    best = config.count("topk_group")
    if count % groups or best > groups or config.count("num_experts_per_tok") > best * count // groups:
        raise ValueError(f"{config.origin}: n_group, topk_group and num_experts_per_tok do not fit {count} experts")
    return {"groups": groups, "best_groups": best}


class LatentDecoder(Decoder):
    """A model with multi-head latent attention."""

    def configure(self) -> None:
        config = self.config
        self.latent = LatentCacheSpec(
            kv_lora_rank=config.count("kv_lora_rank"), rope_dim=config.count("qk_rope_head_dim")
        )
        self.rotary = Rotary(config, self.rope_span(), self.context, interleaved=config.flag("rope_interleave", True))
        if int(self.rope_span() * self.rotary.settings.positive("partial_rotary_factor", 1)) != self.latent.rope_dim:
            raise ValueError(f"partial_rotary_factor in {self.rotary.settings.origin} does not fit qk_rope_head_dim")
        self.tables["rotary"] = self.rotary

    def rope_span(self) -> int:
        """Returns the number of channels of which `partial_rotary_factor` is a share."""
        return self.latent.rope_dim

    def mscale(self) -> float:
        """Returns YaRN's factor on whole queries and keys."""
        rope = self.rotary.settings
        if self.rotary.kind == "default" or not rope.values.get("mscale_all_dim"):
            return 1.0
        return 1 + 0.1 * rope.positive("mscale_all_dim") * math.log(max(rope.positive("factor"), 1))

    def mixer(self, index: int) -> MixerSpec:
        return self.latent_attention()

    def latent_attention(self) -> LatentSpec:
        config = self.config
        qk_nope_head_dim = config.count("qk_nope_head_dim")
        return LatentSpec(
            hidden_size=self.hidden_size,
            num_heads=self.num_heads,
            kv=self.latent,
            q_lora_rank=self.optional_count("q_lora_rank"),
            qk_nope_head_dim=qk_nope_head_dim,
            v_head_dim=config.count("v_head_dim"),
            rotary=self.rotary,
            scale=self.mscale() ** 2 / math.sqrt(qk_nope_head_dim + self.latent.rope_dim),
            bias=config.flag("attention_bias", False),
        )


class DeepSeekMoE(Decoder):
    """A model whose first layers are dense, and whose others have routed and shared experts."""

    @abc.abstractmethod
    def routed(self, spec: MoESpec) -> MoESpec:
        """Returns `spec` with the family's way of picking and weighting experts."""

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(bias=self.mlp_bias) if self.is_dense(index) else self.sparse()

    def is_dense(self, index: int) -> bool:
        config = self.config
        return index < config.integer("first_k_dense_replace", 0) or index % config.count("moe_layer_freq", 1) > 0

    def sparse(self) -> MoESpec:
        config = self.config
        experts = self.experts("n_routed_experts", "moe_intermediate_size")
        shared_size = config.integer("n_shared_experts", 0) * experts.intermediate_size
        shared = self.mlp(shared_size, bias=self.mlp_bias, name="shared_experts") if shared_size else None
        routing = {"scale": config.positive("routed_scaling_factor", 1)}
        return self.routed(MoESpec(experts=experts, activation=self.activation, routing=routing, shared=shared))


class DeepSeekV3MoE(DeepSeekMoE):
    """Has a sigmoid router with a bias in its ranking, and an MTP head that is stored as a further layer."""

    @abc.abstractmethod
    def mixer(self, index: int) -> MixerSpec:
        """Every layer has attention, and so has the head."""

    def routed(self, spec: MoESpec) -> MoESpec:
        self.config.choice("scoring_func", ["sigmoid"], "sigmoid")
        normalize = "chosen" if self.config.flag("norm_topk_prob", False) else None
        routing = {**spec.routing, **expert_groups(self.config), "scoring": "sigmoid", "normalize": normalize}
        return replace(spec, routing=routing, ranking_biases=("gate.e_score_correction_bias",))

    def mtp_layout(self) -> MTPLayout:
        at = f"model.layers.{self.num_layers}"
        specs = self.mixer(self.num_layers), self.sparse()
        return MTPLayout(
            prefix=at,
            embedding_norm=f"{at}.enorm",
            hidden_norm=f"{at}.hnorm",
            projection=f"{at}.eh_proj",
            final_norm=f"{at}.shared_head.norm",
            load_block=lambda loader: self.assemble(loader, at, *specs),
        )


class DeepSeekV2(LatentDecoder, DeepSeekMoE):
    names = ("deepseek_v2", "DeepseekV2ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {"q_lora_rank": 1536}

    def routed(self, spec: MoESpec) -> MoESpec:
        config = self.config
        config.choice("scoring_func", ["softmax"], "softmax")
        grouped = config.choice("topk_method", ["greedy", "group_limited_greedy"], "greedy") != "greedy"
        if config.flag("norm_topk_prob", False):
            raise ValueError(f"norm_topk_prob in {config.origin} is not supported for DeepSeek V2")
        return replace(spec, routing={**spec.routing, **(expert_groups(config) if grouped else {})})


class DeepSeekV3(LatentDecoder, DeepSeekV3MoE):
    names = ("deepseek_v3", "DeepseekV3ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = DeepSeekV2.defaults | {
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
    }
