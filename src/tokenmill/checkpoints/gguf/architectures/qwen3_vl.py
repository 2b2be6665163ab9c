"""The text models of Qwen3-VL. The sections of their multimodal RoPE do not matter for text."""

from .qwen import Qwen3, Qwen3Moe


class Qwen3VL(Qwen3):
    names = ("qwen3vl",)
    model_type = "qwen3_vl_text"


class Qwen3VLMoe(Qwen3Moe):
    names = ("qwen3vlmoe",)
    model_type = "qwen3_vl_moe_text"
