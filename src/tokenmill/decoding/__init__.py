"""From logits to tokens, and from tokens to text."""

from .params import SamplingParams
from .sampler import Sampler
from .text import TextStream

__all__ = ["Sampler", "SamplingParams", "TextStream"]
