"""Text to token ids and back."""

from .definition import Definition
from .tokenizer import Tokenizer

__all__ = ["Definition", "Tokenizer"]
