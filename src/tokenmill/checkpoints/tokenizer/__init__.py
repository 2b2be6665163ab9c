"""Text to token ids and back."""

from .folder import Definition
from .tokenizer import Tokenizer

__all__ = ["Definition", "Tokenizer"]
