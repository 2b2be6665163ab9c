"""The text models of Qwen3.5, 3.6 and 3.8, which are Qwen3-Next with an MLP or with experts.

Their multimodal RoPE gives a token of text the same position on all three axes, which makes it plain RoPE.
"""

from ..layers import FeedForwardSpec
from .qwen3_next import Qwen3Next


class Qwen35(Qwen3Next):
    names = ("qwen3_5", "qwen3_5_text", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")

    def feed_forward(self, index: int) -> FeedForwardSpec:
        return self.mlp()


class Qwen35MoE(Qwen3Next):
    names = ("qwen3_5_moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
