"""Phi-3, Phi-4 and Phi-4-mini, whose merged projections stay merged."""

from collections.abc import Mapping
from typing import ClassVar

from ..architecture import Architecture, Table


class Phi3(Architecture):
    names = ("phi3",)
    model_type = "phi3"

    copied: ClassVar[Mapping[str, str]] = {"attention.sliding_window": "sliding_window"}
    tensors: ClassVar[Table] = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
