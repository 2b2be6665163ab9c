from .grammar import Grammars, Matcher
from .params import SamplingParams
from .sampler import Sampler
from .scores import Score, best_tokens
from .text import TextStream

__all__ = ["Grammars", "Matcher", "Sampler", "SamplingParams", "Score", "TextStream", "best_tokens"]
