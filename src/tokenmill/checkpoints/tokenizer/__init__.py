"""Text to token ids and back."""

from .folder import Definition
from .tokenizer import CALL_MARKERS, THINKING_MARKERS, Tokenizer

__all__ = ["CALL_MARKERS", "THINKING_MARKERS", "Definition", "Tokenizer"]
