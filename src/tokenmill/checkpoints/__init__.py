"""From files to settings, tensors and a tokenizer. Reads only JSON, Jinja, safetensors and GGUF."""

from .config import Config
from .files import Checkpoint
from .storage import TensorInfo
from .tensors import Tensors
from .tokenizer import Tokenizer

__all__ = ["Checkpoint", "Config", "TensorInfo", "Tensors", "Tokenizer"]
