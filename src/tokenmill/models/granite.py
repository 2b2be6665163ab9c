"""Granite, which scales its embeddings, scores, residual branches and logits: dense, sparse, or hybrid with Mamba2."""

from dataclasses import replace
from typing import Any, ClassVar

from ..layers import FeedForwardSpec, Loader, MixerSpec, MLPSpec, MoESpec
from ..layers.mamba2 import Mamba2Spec, time_step_limits
from ..layers.mlp import MLP
from .decoder import Decoder

_WRAPPERS = (
    "granite4_vision",
    "Granite4VisionForConditionalGeneration",
    "granite_speech",
    "GraniteSpeechForConditionalGeneration",
)
_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}


class Granite(Decoder):
    names: ClassVar[tuple[str, ...]] = ("granite", "GraniteForCausalLM", "granite4_vision_text", *_WRAPPERS)
    wrappers = _WRAPPERS
    towers = (
        "vision_tower.",
        "image_newline",
        "layerwise_projectors.",
        "spatial_projectors.",
        "encoder.",
        "projector.",
    )

    def configure(self) -> None:
        super().configure()
        self.embedding_scale = self.config.positive("embedding_multiplier", 1)
        self.logit_scale = 1 / self.config.positive("logits_scaling", 1)
        self.branch_scale = self.config.positive("residual_multiplier", 1)

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(scale=self.config.positive("attention_multiplier", 1), out_scale=self.branch_scale)

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(bias=self.mlp_bias, out_scale=self.branch_scale)


class SharedMLPSpec(MLPSpec):
    """The shared expert, which checkpoints keep beside the mixture of experts and not within it."""

    def load(self, loader: Loader, block: str) -> MLP:
        block = block.removesuffix(".block_sparse_moe")
        if f"{block}.{self.name}.gate_proj.weight" in loader.tensors:  # a GGUF file has gate and up apart
            return MLP(loader, block, self)
        return MLP(loader, block, replace(self, projections=("input_linear", "input_linear", "output_linear")))


class GraniteMoE(Granite):
    names: ClassVar[tuple[str, ...]] = (
        "granitemoe",
        "GraniteMoeForCausalLM",
        "granitemoeshared",
        "GraniteMoeSharedForCausalLM",
    )

    def shared_mlp(self) -> MLPSpec:
        return SharedMLPSpec(
            hidden_size=self.hidden_size,
            intermediate_size=self.config.count("shared_intermediate_size"),
            activation=self.activation,
            name="shared_mlp",
            out_scale=self.branch_scale,
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return MoESpec(
            experts=self.experts("num_local_experts", "intermediate_size"),
            activation=self.activation,
            routing={"normalize": "chosen", "scale": self.branch_scale},
            names=("block_sparse_moe",),
            routers=("router.layer", "router"),
            shared=self.shared_mlp() if self.config.integer("shared_intermediate_size", 0) else None,
        )


class GraniteHybrid(GraniteMoE):
    """Granite 4.0. Some of its models have no experts, and some no Mamba2."""

    names = ("granitemoehybrid", "GraniteMoeHybridForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 1024,
    }

    @property
    def has_rope(self) -> bool:
        return self.config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"

    def is_mamba(self, index: int) -> bool:
        config = self.config
        key = "layers_block_type" if "layers_block_type" in config else "layer_types"
        types = config.by_layer(key, str) or ["mamba"] * self.num_layers
        if len(types) != self.num_layers or types[index] not in _IS_MAMBA:
            raise ValueError(f"{key} in {config.origin} must be mamba or attention for each layer")
        return _IS_MAMBA[types[index]]

    def mixer(self, index: int) -> MixerSpec:
        if not self.is_mamba(index):
            return super().mixer(index)
        config = self.config
        inner_size = config.count("mamba_expand", 2) * self.hidden_size
        num_heads = config.count("mamba_n_heads", 128)
        num_groups = config.count("mamba_n_groups", 1)
        is_auto = config.values.get("mamba_d_head", "auto") == "auto"
        head_dim = inner_size // num_heads if is_auto else config.count("mamba_d_head")
        if num_heads * head_dim != inner_size:
            raise ValueError(f"{config.origin}: mamba_n_heads * mamba_d_head is not mamba_expand * hidden_size")
        if num_heads % num_groups:
            raise ValueError(f"mamba_n_heads in {config.origin} is no multiple of mamba_n_groups")
        return Mamba2Spec(
            name="mamba",
            hidden_size=self.hidden_size,
            num_heads=num_heads,
            head_dim=head_dim,
            num_groups=num_groups,
            state_size=config.count("mamba_d_state", 256),
            conv_kernel_size=config.count("mamba_d_conv", 4),
            activation=self.activation,
            eps=self.norms.eps,
            time_step_limits=time_step_limits(config),
            conv_bias=config.flag("mamba_conv_bias", True),
            bias=config.flag("mamba_proj_bias", False),
            out_scale=self.branch_scale,
        )

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return super().feed_forward(index) if self.config.integer("num_local_experts", 0) else self.shared_mlp()
