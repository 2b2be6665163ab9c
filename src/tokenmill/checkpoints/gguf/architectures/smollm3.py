"""SmolLM3. Its files do not say which layers have no RoPE: it is every fourth, as the config has it by default."""

from ..architecture import Architecture


class SmolLM3(Architecture):
    names = ("smollm3",)
    model_type = "smollm3"
    interleaves = True
