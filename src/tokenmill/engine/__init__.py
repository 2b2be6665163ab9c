"""A scheduler, a runner, and `LLM` over them."""

from .llm import LLM
from .outputs import Chunk, Completion

__all__ = ["LLM", "Chunk", "Completion"]
