"""From logits to tokens, and from tokens to text."""

from .grammar import Grammars, grammar_of
from .params import SamplingParams
from .sampler import LogitBias, Sampler
from .scores import Score, best_tokens
from .speculation import Speculation
from .text import TextStream
from .thinking import Markers, MessageMarkers, Thinking

__all__ = [
    "Grammars",
    "LogitBias",
    "Markers",
    "MessageMarkers",
    "Sampler",
    "SamplingParams",
    "Score",
    "Speculation",
    "TextStream",
    "Thinking",
    "best_tokens",
    "grammar_of",
]
