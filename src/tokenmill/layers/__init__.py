"""Blocks that model families share, written in terms of `tokenmill.ops`. The residual stream is float32.

A *spec* describes a layer from the config alone, and its `load` reads the layer's weights.
"""

from .attention import Attention, AttentionSpec
from .block import Block, FeedForward, FeedForwardSpec, Mixer, MixerSpec, PreNormBlock
from .delta_net import DeltaNetSpec
from .experts import ExpertSizes
from .latent import LatentSpec
from .linear import Linear, Rows
from .loader import Loader, Part, Placement
from .mlp import MLPSpec, activation_of
from .moe import MoE, MoESpec
from .norm import NormSpec, RMSNorm
from .paged import QKRope
from .rotary import PositionTable, QueryScales, Rotary
from .vocabulary import load_vocabulary

__all__ = [
    "Attention",
    "AttentionSpec",
    "Block",
    "DeltaNetSpec",
    "ExpertSizes",
    "FeedForward",
    "FeedForwardSpec",
    "LatentSpec",
    "Linear",
    "Loader",
    "MLPSpec",
    "Mixer",
    "MixerSpec",
    "MoE",
    "MoESpec",
    "NormSpec",
    "Part",
    "Placement",
    "PositionTable",
    "PreNormBlock",
    "QKRope",
    "QueryScales",
    "RMSNorm",
    "Rotary",
    "Rows",
    "activation_of",
    "load_vocabulary",
]
