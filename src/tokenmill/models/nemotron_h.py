"""Nemotron-H and Nemotron 3: each layer is one of Mamba2, attention without RoPE, an ungated MLP, or experts."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ..checkpoints import Config, Tensors
from ..layers import Block, FeedForwardSpec, Loader, MixerSpec, MLPSpec, MoE, MoESpec, PreNormBlock, activation_of
from ..layers.attention import AttentionNames
from ..layers.linear import as_type
from ..layers.mamba2 import Mamba2Spec, time_step_limits
from .decoder import Decoder
from .deepseek import expert_groups
from .mtp import MTPLayout

# The letter that a pattern has for each type of layer.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_OLDER_KEYS = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def _pattern(config: Config, prefix: str = "") -> str:
    """Returns a letter for each layer of the model, or with the `prefix` "mtp_" of its MTP head."""
    listed = f"{prefix}layers_block_type"
    spelled = f"{prefix}hybrid_override_pattern"
    types = config.by_layer(listed, str)
    pattern = "".join(_LETTERS.get(kind, "?") for kind in types) or config.text(spelled, "*E" if prefix else "")
    if not pattern or not set(pattern) <= set(_LETTERS.values()):
        raise ValueError(f"{config.origin} must have mamba, attention, mlp or moe in {listed}, or M*-E in {spelled}")
    return pattern


@dataclass(frozen=True, kw_only=True)
class LatentMoESpec(MoESpec):
    """`experts.hidden_size` is the size of the latent."""

    hidden_size: int
    bias: bool  # of the projections to the latent and back

    def load(self, loader: Loader, block: str) -> MoE:
        return LatentMoE(loader, block, self)


class LatentMoE(MoE):
    """The routed experts work in a latent that is narrower than the residual stream. Each rank projects it whole."""

    def __init__(self, loader: Loader, block: str, spec: LatentMoESpec) -> None:
        self._hidden_size = spec.hidden_size
        super().__init__(loader, block, spec)
        shape = (spec.experts.hidden_size, spec.hidden_size)
        self.down = loader.column_parallel(f"{self.prefix}.fc1_latent_proj", shape, spec.bias)
        self.up = loader.column_parallel(f"{self.prefix}.fc2_latent_proj", shape[::-1], spec.bias)

    def router_weight(self, tensors: Tensors, prefix: str, name: str) -> torch.Tensor:
        return tensors.read(name, (self.spec.experts.count, self._hidden_size))

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        assert self.shared is not None
        weights, chosen = self.route(self.router(x))
        residual = self.shared(x, residual)
        latent = as_type(self.down(x), torch.float32)
        return self.up(self.experts(latent, weights, chosen, None), residual=residual)


class NemotronH(Decoder):
    names = (
        "nemotron_h",
        "NemotronHForCausalLM",
        "nemotron_h_omni",
        "NemotronH_Nano_VL_V2",
        "NemotronH_Nano_Omni_Reasoning_V3",
        "NemotronH_Omni_Reasoning_V3",
    )
    towers = (
        "mtp.",
        "language_model.mtp.",
        "vision_",
        "mlp1.",
        "multi_modal_projector.",
        "sound_",
        "audio_",
        "embed_audio.",
    )

    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    activation_key = "mlp_hidden_act"
    eps_key = "layer_norm_epsilon"
    embedding_name = "embeddings"
    final_norm_name = "norm_f"
    mixer_norm_name = "norm"
    mlp_norm_name = "norm"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._mtp_root = "language_model.mtp" if "llm_config" in config or "text_config" in config else "mtp"

    def text_config(self, config: Config) -> Config:
        text = config.section("llm_config") if "llm_config" in config else super().text_config(config)
        renamed = {key: text.values[older] for older, key in _OLDER_KEYS.items() if older in text}
        return text.with_defaults(renamed | {"num_hidden_layers": len(_pattern(text))})

    @property
    def has_rope(self) -> bool:
        return False

    def configure(self) -> None:
        super().configure()
        config = self.config
        self.pattern = _pattern(config)
        if len(self.pattern) != self.num_layers:
            raise ValueError(
                f"num_hidden_layers in {config.origin} is not the {len(self.pattern)} layers that it lists"
            )
        if "sliding_window" in config:
            raise ValueError(f"sliding_window in {config.origin} is not supported for Nemotron-H")

    def self_attention(self) -> MixerSpec:
        return self.attention(names=AttentionNames(module="mixer"))

    def mamba(self) -> MixerSpec:
        config = self.config
        num_heads = config.count("mamba_num_heads", 128)
        num_groups = config.count("n_groups", 8)
        if num_heads % num_groups:
            raise ValueError(f"mamba_num_heads in {config.origin} is no multiple of n_groups")
        return Mamba2Spec(
            name="mixer",
            hidden_size=self.hidden_size,
            num_heads=num_heads,
            head_dim=config.count("mamba_head_dim", 64),
            num_groups=num_groups,
            state_size=config.count("ssm_state_size", 128),
            conv_kernel_size=config.count("conv_kernel", 4),
            activation=activation_of(config, "mamba_hidden_act"),
            eps=self.norms.eps,
            time_step_limits=time_step_limits(config),
            conv_bias=config.flag("use_conv_bias", True),
            bias=config.flag("use_bias", False),
        )

    def ungated(self, name: str, size_key: str) -> MLPSpec:
        size = self.config.count(size_key)
        return self.mlp(size, bias=self.mlp_bias, name=name, projections=(None, "up_proj", "down_proj"))

    def sparse(self) -> FeedForwardSpec:
        config = self.config
        if config.integer("n_shared_experts", 1) != 1:
            raise ValueError(f"n_shared_experts in {config.origin} must be 1")
        latent_size = self.optional_count("moe_latent_size")
        experts = self.experts("n_routed_experts", "moe_intermediate_size")
        spec = MoESpec(
            experts=replace(experts, gated=False, hidden_size=latent_size or self.hidden_size),
            activation=self.activation,
            routing={
                "scoring": "sigmoid",
                "normalize": "chosen" if config.flag("norm_topk_prob", True) else None,
                "scale": config.positive("routed_scaling_factor", 1),
                **expert_groups(config),
            },
            names=("mixer",),
            ranking_biases=("gate.e_score_correction_bias",),
            shared=self.ungated("shared_experts", "moe_shared_expert_intermediate_size"),
        )
        return LatentMoESpec(hidden_size=self.hidden_size, bias=self.mlp_bias, **vars(spec)) if latent_size else spec

    def mixer(self, index: int) -> MixerSpec | None:
        letter = self.pattern[index]
        return self.mamba() if letter == "M" else self.self_attention() if letter == "*" else None

    def feed_forward(self, index: int) -> FeedForwardSpec | None:
        letter = self.pattern[index]
        return self.sparse() if letter == "E" else self.ungated("mixer", "intermediate_size") if letter == "-" else None

    def mtp_layout(self) -> MTPLayout:
        """Nemotron 3's head has two layers, attention and then experts."""
        config = self.config
        if (pattern := _pattern(config, "mtp_")) != "*E":
            raise ValueError(f"the MTP head in {config.origin} must have the layers *E, not {pattern}")
        at = f"{self._mtp_root}.layers"

        def load_block(loader: Loader) -> Block:
            return PreNormBlock(
                mixer_norm=self.load_norm(loader, f"{at}.0.norm"),
                mixer=self.self_attention().load(loader, f"{at}.0"),
                mlp_norm=self.load_norm(loader, f"{at}.1.norm"),
                mlp=self.sparse().load(loader, f"{at}.1"),
            )

        return MTPLayout(
            prefix=at,
            embedding_norm=f"{at}.0.enorm",
            hidden_norm=f"{at}.0.hnorm",
            projection=f"{at}.0.eh_proj",
            final_norm=f"{at}.1.final_layernorm",
            load_block=load_block,
        )
