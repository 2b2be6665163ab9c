"""The text models of Qwen2.5-VL and Qwen3-VL."""

from .qwen import Qwen2, Qwen3, Qwen3Moe


class Qwen2VL(Qwen2):
    names = ("qwen2vl",)
    model_type = "qwen2_5_vl_text"


class Qwen3VL(Qwen3):
    names = ("qwen3vl",)
    model_type = "qwen3_vl_text"


class Qwen3VLMoe(Qwen3Moe):
    names = ("qwen3vlmoe",)
    model_type = "qwen3_vl_moe_text"
