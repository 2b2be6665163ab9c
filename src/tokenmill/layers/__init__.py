"""Blocks that model families share, written in terms of `tokenmill.ops`. Activations are float32."""

from .attention import Attention
from .linear import Linear
from .loader import Loader, Shard
from .mlp import GatedMLP
from .norm import RMSNorm
from .rotary import Rotary
from .vocabulary import load_vocabulary

__all__ = ["Attention", "GatedMLP", "Linear", "Loader", "RMSNorm", "Rotary", "Shard", "load_vocabulary"]
