"""Blocks that model families share, written in terms of `tokenmill.ops`. The residual stream is float32.

A *spec* describes a layer from the config alone, and its `load` reads the layer's weights.
"""

from .attention import AttentionSpec
from .block import Block, FeedForwardSpec, MixerSpec
from .delta_net import DeltaNetSpec
from .experts import ExpertSizes
from .latent import LatentSpec
from .linear import Linear
from .loader import Loader, Placement
from .mlp import MLPSpec, activation_of
from .moe import MoESpec
from .norm import NormSpec, RMSNorm
from .rotary import PositionTable, QueryScales, Rotary
from .vocabulary import load_vocabulary

__all__ = [
    "AttentionSpec",
    "Block",
    "DeltaNetSpec",
    "ExpertSizes",
    "FeedForwardSpec",
    "LatentSpec",
    "Linear",
    "Loader",
    "MLPSpec",
    "MixerSpec",
    "MoESpec",
    "NormSpec",
    "Placement",
    "PositionTable",
    "QueryScales",
    "RMSNorm",
    "Rotary",
    "activation_of",
    "load_vocabulary",
]
