"""Text to token ids and back."""

from .folder import Definition
from .tokenizer import CALL_MARKERS, SPACE_MARK, THINKING_MARKERS, Tokenizer

__all__ = ["CALL_MARKERS", "SPACE_MARK", "THINKING_MARKERS", "Definition", "Tokenizer"]
