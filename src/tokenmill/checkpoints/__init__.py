"""Reads a checkpoint's config, tensors and tokenizer, from JSON, Jinja, safetensors and GGUF only."""

from .config import Config
from .files import Checkpoint
from .storage import TensorInfo
from .tensors import Tensors
from .tokenizer import Tokenizer

__all__ = ["Checkpoint", "Config", "TensorInfo", "Tensors", "Tokenizer"]
