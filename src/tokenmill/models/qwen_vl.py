"""The text models of Qwen2.5-VL and Qwen3-VL, which are Qwen2's and Qwen3's. For text, M-RoPE is plain RoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from ..layers import FeedForwardSpec, Loader, MoE, MoESpec
from .qwen import Qwen2, Qwen3, Qwen3MoE

_DEFAULTS: dict[str, Any] = Qwen3MoE.defaults | {"max_position_embeddings": 128000, "rope_theta": 5e5}


class EitherWayMoESpec(MoESpec):
    """Qwen publishes the experts' stacks with their inputs first, and transformers saves them with outputs first."""

    def load(self, loader: Loader, block: str) -> MoE:
        sizes = self.experts
        outputs_first = sizes.count, 2 * sizes.intermediate_size, sizes.hidden_size
        try:
            loader.tensors.matrix_in_stack(f"{block}.mlp.experts.gate_up_proj", outputs_first, 0)
        except ValueError:  # a fault other than the shape is raised again when the experts load
            sizes = replace(sizes, transposed=True)
        return MoE(loader, block, replace(self, experts=sizes))


class Qwen25VL(Qwen2):
    names = ("qwen2_5_vl", "qwen2_5_vl_text", "Qwen2_5_VLForConditionalGeneration")
    towers = ("visual.",)

    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "max_window_layers": 80,
    }


class Qwen3VL(Qwen3):
    names = ("qwen3_vl", "qwen3_vl_text", "Qwen3VLForConditionalGeneration")
    towers = ("visual.",)

    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {"head_dim": 128}


class Qwen3VLMoE(Qwen3MoE):
    names = ("qwen3_vl_moe", "qwen3_vl_moe_text", "Qwen3VLMoeForConditionalGeneration")
    towers = ("visual.",)

    defaults: ClassVar[dict[str, Any]] = _DEFAULTS | {"norm_topk_prob": True, "tie_word_embeddings": True}

    def feed_forward(self, index: int) -> FeedForwardSpec:
        spec = super().feed_forward(index)
        return EitherWayMoESpec(**vars(spec)) if isinstance(spec, MoESpec) else spec
