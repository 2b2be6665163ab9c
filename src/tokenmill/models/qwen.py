"""Qwen2 (and 2.5) and Qwen3, dense and with experts."""

from typing import Any, ClassVar

import torch

from .. import ops
from ..checkpoints import Tensors
from ..layers import FeedForwardSpec, Loader, MixerSpec, MoE, MoESpec
from ..layers.linear import as_type
from .decoder import Decoder


class GatedSharedMoESpec(MoESpec):
    def load(self, loader: Loader, block: str) -> MoE:
        return GatedSharedMoE(loader, block, self)


class GatedSharedMoE(MoE):
    """The shared expert's output is multiplied by a sigmoid gate. The router computes its logit, as one more row."""

    def router_weight(self, tensors: Tensors, prefix: str, name: str) -> torch.Tensor:
        router = super().router_weight(tensors, prefix, name)
        return torch.cat([router, tensors.read(f"{prefix}.shared_expert_gate.weight", (1, router.shape[1]))])

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        assert self.shared is not None
        logits = self.router(x)
        weights, chosen = self.route(logits[:, :-1])
        gate = ops.activate(logits[:, -1:], "sigmoid")
        total = as_type(ops.mul(self.shared(x, None), gate), torch.float32)
        if residual is not None:
            ops.add(total, residual, out=total)
        return self.experts(x, weights, chosen, total)


class Qwen2(Decoder):
    names: ClassVar[tuple[str, ...]] = ("qwen2", "Qwen2ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def slides(self, index: int) -> bool:
        return index >= self.config.integer("max_window_layers")

    def window(self, index: int) -> int | None:
        sliding = self.is_of_type(index, "sliding_attention", self.slides(index))
        return (
            self.optional_count("sliding_window") if sliding and self.config.flag("use_sliding_window", False) else None
        )

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(qkv_bias=self.config.flag("qkv_bias", True), out_bias=False, window=self.window(index))

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp(bias=self.mlp_bias)

    def sparse(self, index: int, *, shared: bool) -> FeedForwardSpec:
        """Describes the feed-forward layer of the families with experts."""
        config = self.config
        count = "num_local_experts" if "num_local_experts" in config else "num_experts"
        dense = index in config.by_layer("mlp_only_layers", int) or (index + 1) % config.count("decoder_sparse_step", 1)
        if dense or not config.integer(count):
            return self.mlp()
        kind = GatedSharedMoESpec if shared else MoESpec
        return kind(
            experts=self.experts(count, "moe_intermediate_size"),
            activation=self.activation,
            routing={"normalize": "chosen" if config.flag("norm_topk_prob", False) else None},
            shared=self.mlp(config.count("shared_expert_intermediate_size"), name="shared_expert") if shared else None,
        )


class Qwen3(Qwen2):
    names: ClassVar[tuple[str, ...]] = ("qwen3", "Qwen3ForCausalLM")

    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(qk_norm=self.norms, window=self.window(index))


class Qwen2MoE(Qwen2):
    names = ("qwen2_moe", "Qwen2MoeForCausalLM")

    def slides(self, index: int) -> bool:
        return index % 2 == 0 and index < self.config.integer("max_window_layers")

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.sparse(index, shared=True)


class Qwen3MoE(Qwen3):
    names: ClassVar[tuple[str, ...]] = ("qwen3_moe", "Qwen3MoeForCausalLM")

    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults

    def slides(self, index: int) -> bool:
        return True

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.sparse(index, shared=False)
